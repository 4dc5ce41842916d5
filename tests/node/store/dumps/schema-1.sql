-- A database of generated data as schema 1 stored it. It is never edited.
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'prognode','first_schema','2027-01-02 17:31:31.604719+00:00');
CREATE TABLE alerts (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    destination TEXT NOT NULL,
    was_high INTEGER NOT NULL,
    findings TEXT NOT NULL,
    PRIMARY KEY (study_uid, destination)
);
INSERT INTO "alerts" VALUES('1.2.3','ris',1,'{"study_uid":"1.2.3","pipeline":"breast-pet-mri","priority":"high","reason":"A suspicious lesion with no baseline","identity":{"patient_id":"P1","issuer":"","patient_name":"Test^Patient","birth_date":null,"sex":"","age_years":null,"study_date":null,"study_time":"","accession_number":"","description":"","urgent":false,"synthetic":false,"header":{"00100010":{"vr":"PN","Value":[{"Alphabetic":"Test^Patient"}]},"00100020":{"vr":"LO","Value":["P1"]}}},"series":[{"series_uid":"1.2","number":3,"description":"T2","role":"t2","reason":"T2"}],"references":[{"series_uid":"1.2.3.1","series_number":1,"description":"DCE","frame_of_reference_uid":"1.2.4","shape":[20,75,83],"affine":[[0.0,0.0,1.0,-40.0],[0.0,1.0,0.0,-40.0],[2.0,0.0,0.0,-20.0],[0.0,0.0,0.0,1.0]],"slice_thickness_mm":2.0,"frames":[{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.1","instance_number":1,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.2","instance_number":2,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.3","instance_number":3,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.4","instance_number":4,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.5","instance_number":5,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.6","instance_number":6,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.7","instance_number":7,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.8","instance_number":8,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.9","instance_number":9,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.10","instance_number":10,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.11","instance_number":11,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.12","instance_number":12,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.13","instance_number":13,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.14","instance_number":14,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.15","instance_number":15,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.16","instance_number":16,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.17","instance_number":17,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.18","instance_number":18,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.19","instance_number":19,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.20","instance_number":20,"frame_number":null}],"shares_series":false}],"lesions":[{"number":1,"tracking_uid":"1.2.5.1","source":"automatic","is_index":true,"suspicious":true,"side":"left","quadrant":null,"centre_lps_mm":[20.0,-15.0,0.0],"volume_ml":1.772,"diameter_mm":24.0,"measurements":{"volume_ml":33.3,"diameter_mm":33.3,"in_plane_diameter_mm":33.3,"extent_mm":33.3,"ftv_ml":33.3,"early_enhancement_pct":33.3,"peak_enhancement_pct":33.3,"washout_pct":33.3,"plateau_pct":33.3,"persistent_pct":33.3,"adc_mean":33.3,"adc_darkest":33.3,"adc_parenchyma":33.3,"suv_max":33.3,"suv_mean":33.3,"suv_min":33.3,"suv_peak":33.3,"suv_parenchyma":33.3,"mtv_ml":33.3,"tlg_g":33.3,"plasma_flow":33.3,"distribution_volume":33.3,"mean_transit_s":33.3,"length_mm":33.3,"largest_area_mm2":33.3,"total_ftv_ml":33.3,"motion_mm":33.3},"withheld":{},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}},"other_readers":[{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}}],"outline":{"reference":0,"offset":[4,19,54],"shape":[13,13,13],"bits":"eJxdjzEOwjAMRR11CFsuUJFrsOVilZKKgWNwFMrUkSukYmAkFYsrWTVOaCvRPz5__f8NsOoA_6qg1sm1pLt6YycVzYXcwAZdwMV2BNQ9u4l7cnFWnUDVmdBUH74Sv9gmbpNAnXyxPWafL_5OUlqhe2bbm2_5IgEQQJEdV1sJ8LmpMbgFjLLAZlhLwMB26Tmj_g1FE3k3tMyyikz0Kunds1K66QtEs26h"}},{"number":2,"tracking_uid":"1.2.5.2","source":"seg","is_index":false,"suspicious":true,"side":"right","quadrant":null,"centre_lps_mm":[-25.0,10.0,-8.0],"volume_ml":0.244,"diameter_mm":12.0,"measurements":{"ftv_ml":1.234,"extent_mm":31.0,"washout_pct":55.0,"plateau_pct":30.0,"persistent_pct":15.0},"withheld":{"plasma_flow":"too few phases","mean_transit_s":"too few phases"},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{},"other_readers":[],"outline":{"reference":0,"offset":[3,47,12],"shape":[7,7,7],"bits":"eJxjYGBoYGBgkPj5-XEDg13Nz88PmOTt_v380MA_367mBwNz_3w7C6A8ExADAGwODz0="}}],"measurements":{"motion_mm":1.26},"notes":["Early phase: 1, at 90 s."],"comparison":{"baseline_study_uid":"1.2.9","baseline_date":"2024-01-05","category":"partial-response","summary":"Partial response by size, breast lesions only","lesions":[{"tracking_uid":"1.2.5.1","number":1,"side":"left","status":"matched","changes":{"diameter_mm":{"baseline":48.0,"current":24.0,"percent":-50.0}}},{"tracking_uid":"1.2.5.7","number":null,"side":"right","status":"vanished","changes":{}}]},"predictions":[{"model":"breast-pcr","version":"3","endpoint":"pathological complete response","performance":"AUC 0.76 on I-SPY1","lesion":1,"probability":0.414,"withheld":null,"contributions":[{"input":"her2","value":1.0,"effect":0.6},{"input":"extent_mm","value":31.0,"effect":-0.2}],"imputed":["age"]},{"model":"breast-nodes","version":"","endpoint":"","performance":"","lesion":null,"probability":null,"withheld":"no grade","contributions":[],"imputed":[]}],"assumptions":["The table has no dates."]}');
CREATE TABLE analyses (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    input_digest TEXT NOT NULL,
    features TEXT NOT NULL,
    subtractions TEXT,
    findings TEXT NOT NULL
);
INSERT INTO "analyses" VALUES('1.2.3','0','[]',NULL,'{"study_uid":"1.2.3","pipeline":"breast-pet-mri","priority":"high","reason":"A suspicious lesion with no baseline","identity":{"patient_id":"P1","issuer":"","patient_name":"Test^Patient","birth_date":null,"sex":"","age_years":null,"study_date":null,"study_time":"","accession_number":"","description":"","urgent":false,"synthetic":false,"header":{"00100010":{"vr":"PN","Value":[{"Alphabetic":"Test^Patient"}]},"00100020":{"vr":"LO","Value":["P1"]}}},"series":[{"series_uid":"1.2","number":3,"description":"T2","role":"t2","reason":"T2"}],"references":[{"series_uid":"1.2.3.1","series_number":1,"description":"DCE","frame_of_reference_uid":"1.2.4","shape":[20,75,83],"affine":[[0.0,0.0,1.0,-40.0],[0.0,1.0,0.0,-40.0],[2.0,0.0,0.0,-20.0],[0.0,0.0,0.0,1.0]],"slice_thickness_mm":2.0,"frames":[{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.1","instance_number":1,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.2","instance_number":2,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.3","instance_number":3,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.4","instance_number":4,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.5","instance_number":5,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.6","instance_number":6,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.7","instance_number":7,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.8","instance_number":8,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.9","instance_number":9,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.10","instance_number":10,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.11","instance_number":11,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.12","instance_number":12,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.13","instance_number":13,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.14","instance_number":14,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.15","instance_number":15,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.16","instance_number":16,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.17","instance_number":17,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.18","instance_number":18,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.19","instance_number":19,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.20","instance_number":20,"frame_number":null}],"shares_series":false}],"lesions":[{"number":1,"tracking_uid":"1.2.5.1","source":"automatic","is_index":true,"suspicious":true,"side":"left","quadrant":null,"centre_lps_mm":[20.0,-15.0,0.0],"volume_ml":1.772,"diameter_mm":24.0,"measurements":{"volume_ml":33.3,"diameter_mm":33.3,"in_plane_diameter_mm":33.3,"extent_mm":33.3,"ftv_ml":33.3,"early_enhancement_pct":33.3,"peak_enhancement_pct":33.3,"washout_pct":33.3,"plateau_pct":33.3,"persistent_pct":33.3,"adc_mean":33.3,"adc_darkest":33.3,"adc_parenchyma":33.3,"suv_max":33.3,"suv_mean":33.3,"suv_min":33.3,"suv_peak":33.3,"suv_parenchyma":33.3,"mtv_ml":33.3,"tlg_g":33.3,"plasma_flow":33.3,"distribution_volume":33.3,"mean_transit_s":33.3,"length_mm":33.3,"largest_area_mm2":33.3,"total_ftv_ml":33.3,"motion_mm":33.3},"withheld":{},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}},"other_readers":[{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}}],"outline":{"reference":0,"offset":[4,19,54],"shape":[13,13,13],"bits":"eJxdjzEOwjAMRR11CFsuUJFrsOVilZKKgWNwFMrUkSukYmAkFYsrWTVOaCvRPz5__f8NsOoA_6qg1sm1pLt6YycVzYXcwAZdwMV2BNQ9u4l7cnFWnUDVmdBUH74Sv9gmbpNAnXyxPWafL_5OUlqhe2bbm2_5IgEQQJEdV1sJ8LmpMbgFjLLAZlhLwMB26Tmj_g1FE3k3tMyyikz0Kunds1K66QtEs26h"}},{"number":2,"tracking_uid":"1.2.5.2","source":"seg","is_index":false,"suspicious":true,"side":"right","quadrant":null,"centre_lps_mm":[-25.0,10.0,-8.0],"volume_ml":0.244,"diameter_mm":12.0,"measurements":{"ftv_ml":1.234,"extent_mm":31.0,"washout_pct":55.0,"plateau_pct":30.0,"persistent_pct":15.0},"withheld":{"plasma_flow":"too few phases","mean_transit_s":"too few phases"},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{},"other_readers":[],"outline":{"reference":0,"offset":[3,47,12],"shape":[7,7,7],"bits":"eJxjYGBoYGBgkPj5-XEDg13Nz88PmOTt_v380MA_367mBwNz_3w7C6A8ExADAGwODz0="}}],"measurements":{"motion_mm":1.26},"notes":["Early phase: 1, at 90 s."],"views":[{"kind":"slice","caption":"Lesion 1: series 1, image 11","png":"iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAAAAABX3VL4AAAADklEQVR4nGNgYGBgYAAAAAYAAXKCmeoAAAAASUVORK5CYII="},{"kind":"mip","caption":"Subtraction MIP, axial","png":"iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAAAAABX3VL4AAAADklEQVR4nGNgYGBgYAAAAAYAAXKCmeoAAAAASUVORK5CYII="}],"comparison":{"baseline_study_uid":"1.2.9","baseline_date":"2024-01-05","category":"partial-response","summary":"Partial response by size, breast lesions only","lesions":[{"tracking_uid":"1.2.5.1","number":1,"side":"left","status":"matched","changes":{"diameter_mm":{"baseline":48.0,"current":24.0,"percent":-50.0}}},{"tracking_uid":"1.2.5.7","number":null,"side":"right","status":"vanished","changes":{}}]},"predictions":[{"model":"breast-pcr","version":"3","endpoint":"pathological complete response","performance":"AUC 0.76 on I-SPY1","lesion":1,"probability":0.414,"withheld":null,"contributions":[{"input":"her2","value":1.0,"effect":0.6},{"input":"extent_mm","value":31.0,"effect":-0.2}],"imputed":["age"]},{"model":"breast-nodes","version":"","endpoint":"","performance":"","lesion":null,"probability":null,"withheld":"no grade","contributions":[],"imputed":[]}],"assumptions":["The table has no dates."]}');
CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    study_uid TEXT,
    detail TEXT NOT NULL
);
INSERT INTO "audit" VALUES(1,1.79891109682903790477e+09,'tester','erased',NULL,'studies: 1');
INSERT INTO "audit" VALUES(2,1.79891109780105710024e+09,'tester','clinical values changed','1.2.3','');
INSERT INTO "audit" VALUES(3,1.79891109780107212069e+09,'tester','clinical values recorded',NULL,'1 new');
CREATE TABLE clinical_values (
    id INTEGER PRIMARY KEY,
    patient_id TEXT,
    issuer TEXT,
    name TEXT,
    number REAL,
    text TEXT,
    unit TEXT,
    date TEXT,
    side TEXT,
    surgical INTEGER,
    source TEXT,
    report TEXT,
    status TEXT,
    issued TEXT,
    birth_date TEXT,
    recorded_at REAL
);
INSERT INTO "clinical_values" VALUES(1,'P1','','grade',2.0,'','',NULL,NULL,0,'console','','corrected','',NULL,1.79891109780073523522e+09);
CREATE TABLE erased_reports (study TEXT PRIMARY KEY, version INTEGER NOT NULL, report TEXT NOT NULL);
INSERT INTO "erased_reports" VALUES('30f3fadac3f9d8b6c8a8188a',1,'{"kind":"sr","path":".","sop_class_uid":"1.2.840.10008.5.1.4.1.1.88.34","sop_instance_uid":"2.25.43159879378397055324025761760878076306","series_uid":"2.25.37079980188684625266499925771993380333","made_from":"","pixels":""}');
CREATE TABLE instances (
    sop_instance_uid TEXT PRIMARY KEY,
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    analysable INTEGER NOT NULL,
    -- Absent once retention has deleted the file.
    file TEXT
) WITHOUT ROWID;
INSERT INTO "instances" VALUES('1.2.3.1','1.2.3',1,'images/a/b.dcm');
CREATE TABLE issued (sop_instance_uid TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "issued" VALUES('2.25.246047302558986117897784277799682271656');
INSERT INTO "issued" VALUES('2.25.278428685165469693903103570454674997021');
INSERT INTO "issued" VALUES('2.25.43159879378397055324025761760878076306');
INSERT INTO "issued" VALUES('2.25.50983200877213216082994155202741403080');
INSERT INTO "issued" VALUES('2.25.8425359279323647310236216607532453779');
INSERT INTO "issued" VALUES('2.25.99667356812565695571895771027701100339');
CREATE TABLE jobs (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    kind TEXT NOT NULL CHECK (kind IN ('analyse', 'fetch', 'report')),
    state TEXT NOT NULL DEFAULT 'queued' CHECK (state IN ('queued', 'waiting', 'failed')),
    -- 0, or the random number of the run that has claimed the job.
    running INTEGER NOT NULL DEFAULT 0,
    -- Counts the requests, so that one made during a run is not lost.
    serial INTEGER NOT NULL DEFAULT 1,
    urgent INTEGER NOT NULL DEFAULT 0,
    forced INTEGER NOT NULL DEFAULT 0,
    requested_at REAL NOT NULL,
    due REAL NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    note TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (study_uid, kind)
);
INSERT INTO "jobs" VALUES('1.2.3','report','queued',0,1,0,0,1.79891109780089831354e+09,1.79891109780089831354e+09,0,'');
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    destination TEXT NOT NULL,
    version INTEGER NOT NULL,
    kind TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'delivered', 'dropped')),
    attempts INTEGER NOT NULL DEFAULT 0,
    due REAL NOT NULL,
    error TEXT NOT NULL DEFAULT '',
    created_at REAL NOT NULL,
    delivered_at REAL,
    -- The text of an HL7 message, or a JSON list of files.
    payload TEXT NOT NULL
);
INSERT INTO "outbox" VALUES(1,'1.2.3','pacs',1,'seg','pending',0,1.798911097752417326e+09,'',1.798911097752417326e+09,NULL,'["results/c47f5b18b8a430e698b9fe15/a/seg-2.25.8425359279323647310236216607532453779.dcm"]');
INSERT INTO "outbox" VALUES(2,'1.2.3','pacs',1,'summary','pending',0,1.79891109775932955738e+09,'',1.79891109775932955738e+09,NULL,'["results/c47f5b18b8a430e698b9fe15/a/summary-2.25.246047302558986117897784277799682271656.dcm"]');
INSERT INTO "outbox" VALUES(3,'1.2.3','pacs',1,'sr','pending',0,1.79891109776815152172e+09,'',1.79891109776815152172e+09,NULL,'["results/c47f5b18b8a430e698b9fe15/a/sr-2.25.278428685165469693903103570454674997021.dcm"]');
INSERT INTO "outbox" VALUES(4,'1.2.3','ris',1,'hl7','pending',0,1.79891109776913094521e+09,'',1.79891109776913094521e+09,NULL,'MSH|^~\&|PROGNODE||ris||20270102173137+0000||ORU^R01^ORU_R01|ccc941c93e5ae0bc1f2b|P|2.5.1||||||UNICODE UTF-8
PID|1||P1^^^^MR||Test^Patient|||
OBR|1|||TRIAGE^Prognode triage^99PROGNODE|S|||||||||||||||||20270102173137+0000||NMR|P||^^^^^S
TQ1|1||||||||S^Stat^HL70485
OBX|1|ST|PRIORITY^Priority^99PROGNODE|1|high|||A|||P
OBX|2|TX|REASON^Reason^99PROGNODE|2|A suspicious lesion with no baseline.||||||P
OBX|3|TX|FINDINGS^Findings^99PROGNODE|3|Both breasts: 2 lesions, up to 24 mm||||||P
OBX|4|TX|CHANGE^Change since baseline^99PROGNODE|4|Partial response by size, breast lesions only||||||P
OBX|5|TX|PREDICTION^Prediction^99PROGNODE|5|Pathological complete response: 41% (breast-pcr, lesion 1)||||||P
OBX|6|TX|NOTICE^Notice^99PROGNODE|6|For research use only. Not verified by a physician.||||||P
OBX|7|ST|110180^Study Instance UID^DCM|7|1.2.3||||||P
OBX|8|NM|VERSION^Result version^99PROGNODE|8|1||||||P
');
CREATE TABLE results (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL,
    objects TEXT NOT NULL,
    findings TEXT NOT NULL
);
INSERT INTO "results" VALUES('1.2.3',1,'388e1397220d962ba4f845fa0f024bfe31582805f89e5e3479d3c65e1dc0bd78','[{"kind": "seg", "path": "results/c47f5b18b8a430e698b9fe15/a/seg-2.25.8425359279323647310236216607532453779.dcm", "sop_class_uid": "1.2.840.10008.5.1.4.1.1.66.4", "sop_instance_uid": "2.25.8425359279323647310236216607532453779", "series_uid": "2.25.304618454651994206480866554743813009948", "made_from": "98cb67911c19651ffdb0fb2e31476b229e0b14122ef1c67a84774235c9207819", "pixels": ""}, {"kind": "summary", "path": "results/c47f5b18b8a430e698b9fe15/a/summary-2.25.246047302558986117897784277799682271656.dcm", "sop_class_uid": "1.2.840.10008.5.1.4.1.1.7", "sop_instance_uid": "2.25.246047302558986117897784277799682271656", "series_uid": "2.25.323084109855885810198307614773396760033", "made_from": "", "pixels": ""}, {"kind": "sr", "path": "results/c47f5b18b8a430e698b9fe15/a/sr-2.25.278428685165469693903103570454674997021.dcm", "sop_class_uid": "1.2.840.10008.5.1.4.1.1.88.34", "sop_instance_uid": "2.25.278428685165469693903103570454674997021", "series_uid": "2.25.93363862236133327835137258496664103784", "made_from": "", "pixels": ""}]','{"study_uid":"1.2.3","pipeline":"breast-pet-mri","priority":"high","reason":"A suspicious lesion with no baseline","identity":{"patient_id":"P1","issuer":"","patient_name":"Test^Patient","birth_date":null,"sex":"","age_years":null,"study_date":null,"study_time":"","accession_number":"","description":"","urgent":false,"synthetic":false,"header":{"00100010":{"vr":"PN","Value":[{"Alphabetic":"Test^Patient"}]},"00100020":{"vr":"LO","Value":["P1"]}}},"series":[{"series_uid":"1.2","number":3,"description":"T2","role":"t2","reason":"T2"}],"references":[{"series_uid":"1.2.3.1","series_number":1,"description":"DCE","frame_of_reference_uid":"1.2.4","shape":[20,75,83],"affine":[[0.0,0.0,1.0,-40.0],[0.0,1.0,0.0,-40.0],[2.0,0.0,0.0,-20.0],[0.0,0.0,0.0,1.0]],"slice_thickness_mm":2.0,"frames":[{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.1","instance_number":1,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.2","instance_number":2,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.3","instance_number":3,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.4","instance_number":4,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.5","instance_number":5,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.6","instance_number":6,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.7","instance_number":7,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.8","instance_number":8,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.9","instance_number":9,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.10","instance_number":10,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.11","instance_number":11,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.12","instance_number":12,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.13","instance_number":13,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.14","instance_number":14,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.15","instance_number":15,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.16","instance_number":16,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.17","instance_number":17,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.18","instance_number":18,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.19","instance_number":19,"frame_number":null},{"sop_class_uid":"1.2.840.10008.5.1.4.1.1.4","sop_instance_uid":"1.2.3.1.20","instance_number":20,"frame_number":null}],"shares_series":false}],"lesions":[{"number":1,"tracking_uid":"1.2.5.1","source":"automatic","is_index":true,"suspicious":true,"side":"left","quadrant":null,"centre_lps_mm":[20.0,-15.0,0.0],"volume_ml":1.772,"diameter_mm":24.0,"measurements":{"volume_ml":33.3,"diameter_mm":33.3,"in_plane_diameter_mm":33.3,"extent_mm":33.3,"ftv_ml":33.3,"early_enhancement_pct":33.3,"peak_enhancement_pct":33.3,"washout_pct":33.3,"plateau_pct":33.3,"persistent_pct":33.3,"adc_mean":33.3,"adc_darkest":33.3,"adc_parenchyma":33.3,"suv_max":33.3,"suv_mean":33.3,"suv_min":33.3,"suv_peak":33.3,"suv_parenchyma":33.3,"mtv_ml":33.3,"tlg_g":33.3,"plasma_flow":33.3,"distribution_volume":33.3,"mean_transit_s":33.3,"length_mm":33.3,"largest_area_mm2":33.3,"total_ftv_ml":33.3,"motion_mm":33.3},"withheld":{},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}},"other_readers":[{"cad-pcr":{"fingerprint":"0","values":{"DCE_a":1.5},"missing":{"T2_a":"no T2"}}}],"outline":{"reference":0,"offset":[4,19,54],"shape":[13,13,13],"bits":"eJxdjzEOwjAMRR11CFsuUJFrsOVilZKKgWNwFMrUkSukYmAkFYsrWTVOaCvRPz5__f8NsOoA_6qg1sm1pLt6YycVzYXcwAZdwMV2BNQ9u4l7cnFWnUDVmdBUH74Sv9gmbpNAnXyxPWafL_5OUlqhe2bbm2_5IgEQQJEdV1sJ8LmpMbgFjLLAZlhLwMB26Tmj_g1FE3k3tMyyikz0Kunds1K66QtEs26h"}},{"number":2,"tracking_uid":"1.2.5.2","source":"seg","is_index":false,"suspicious":true,"side":"right","quadrant":null,"centre_lps_mm":[-25.0,10.0,-8.0],"volume_ml":0.244,"diameter_mm":12.0,"measurements":{"ftv_ml":1.234,"extent_mm":31.0,"washout_pct":55.0,"plateau_pct":30.0,"persistent_pct":15.0},"withheld":{"plasma_flow":"too few phases","mean_transit_s":"too few phases"},"curve":[{"phase":0,"seconds":-300.0,"enhancement_pct":0.0},{"phase":1,"seconds":90.0,"enhancement_pct":140.0},{"phase":2,"seconds":200.0,"enhancement_pct":152.0},{"phase":3,"seconds":420.0,"enhancement_pct":118.0}],"features":{},"other_readers":[],"outline":{"reference":0,"offset":[3,47,12],"shape":[7,7,7],"bits":"eJxjYGBoYGBgkPj5-XEDg13Nz88PmOTt_v380MA_367mBwNz_3w7C6A8ExADAGwODz0="}}],"measurements":{"motion_mm":1.26},"notes":["Early phase: 1, at 90 s."],"views":[{"kind":"slice","caption":"Lesion 1: series 1, image 11","png":"iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAAAAABX3VL4AAAADklEQVR4nGNgYGBgYAAAAAYAAXKCmeoAAAAASUVORK5CYII="},{"kind":"mip","caption":"Subtraction MIP, axial","png":"iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAAAAABX3VL4AAAADklEQVR4nGNgYGBgYAAAAAYAAXKCmeoAAAAASUVORK5CYII="}],"comparison":{"baseline_study_uid":"1.2.9","baseline_date":"2024-01-05","category":"partial-response","summary":"Partial response by size, breast lesions only","lesions":[{"tracking_uid":"1.2.5.1","number":1,"side":"left","status":"matched","changes":{"diameter_mm":{"baseline":48.0,"current":24.0,"percent":-50.0}}},{"tracking_uid":"1.2.5.7","number":null,"side":"right","status":"vanished","changes":{}}]},"predictions":[{"model":"breast-pcr","version":"3","endpoint":"pathological complete response","performance":"AUC 0.76 on I-SPY1","lesion":1,"probability":0.414,"withheld":null,"contributions":[{"input":"her2","value":1.0,"effect":0.6},{"input":"extent_mm","value":31.0,"effect":-0.2}],"imputed":["age"]},{"model":"breast-nodes","version":"","endpoint":"","performance":"","lesion":null,"probability":null,"withheld":"no grade","contributions":[],"imputed":[]}],"assumptions":["The table has no dates."]}');
CREATE TABLE sessions (
    token_hash TEXT PRIMARY KEY,
    user TEXT NOT NULL,
    csrf TEXT NOT NULL,
    expires REAL NOT NULL
);
CREATE TABLE shadow_scores (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    model TEXT NOT NULL,
    prediction TEXT NOT NULL
);
INSERT INTO "shadow_scores" VALUES('1.2.3','breast-pcr','{"model":"breast-pcr","version":"3","endpoint":"pathological complete response","performance":"AUC 0.76 on I-SPY1","lesion":1,"probability":0.414,"withheld":null,"contributions":[{"input":"her2","value":1.0,"effect":0.6},{"input":"extent_mm","value":31.0,"effect":-0.2}],"imputed":["age"]}');
CREATE TABLE studies (
    study_uid TEXT PRIMARY KEY,
    origin TEXT NOT NULL CHECK (origin IN ('live', 'prior', 'replay')),
    patient_id TEXT NOT NULL DEFAULT '',
    issuer TEXT NOT NULL DEFAULT '',
    patient_name TEXT NOT NULL DEFAULT '',
    study_date TEXT,
    study_time TEXT NOT NULL DEFAULT '',
    accession_number TEXT NOT NULL DEFAULT '',
    description TEXT NOT NULL DEFAULT '',
    urgent INTEGER NOT NULL DEFAULT 0,
    received_at REAL NOT NULL,
    -- The last new instance or new result.
    changed_at REAL NOT NULL,
    -- The last time a file was written, also for an instance that was known.
    stored_at REAL NOT NULL DEFAULT 0,
    instances INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,
    -- How many analysable instances the last finished look at the study covered.
    inputs_seen INTEGER,
    has_images INTEGER NOT NULL DEFAULT 1,
    corrections TEXT NOT NULL DEFAULT '{}',
    pipeline TEXT,
    -- Of an organ that the node reports on, whether or not it could be assessed.
    reportable INTEGER NOT NULL DEFAULT 0,
    assessed INTEGER NOT NULL DEFAULT 0,
    priority TEXT,
    reason TEXT NOT NULL DEFAULT '',
    version INTEGER NOT NULL DEFAULT 0,
    place INTEGER GENERATED ALWAYS AS (
        CASE
            WHEN priority = 'high' THEN 0
            WHEN priority = 'not-assessed' AND reportable THEN 1
            WHEN priority IS NULL THEN 2
            WHEN priority = 'routine' THEN 3
            ELSE 4
        END
    )
);
INSERT INTO "studies" VALUES('1.2.3','live','P1','','Test^Patient',NULL,'','','',0,1.79891109685953354832e+09,1.79891109773554110527e+09,1.79891109686465930934e+09,1,1,NULL,1,'{"rejected":[[1.0,2.0,3.0]],"index":[4.0,5.0,6.0]}','breast-pet-mri',1,1,'high','A suspicious lesion with no baseline',1);
CREATE TABLE users (name TEXT PRIMARY KEY, password_hash TEXT NOT NULL, created REAL NOT NULL);
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX studies_by_patient ON studies (patient_id);
CREATE INDEX studies_on_worklist ON studies (place, changed_at DESC) WHERE origin != 'prior';
CREATE INDEX studies_with_images ON studies (stored_at) WHERE has_images;
CREATE INDEX instances_by_study ON instances (study_uid);
CREATE INDEX jobs_due ON jobs (kind, urgent, due) WHERE state != 'failed' AND NOT running;
CREATE INDEX outbox_by_study ON outbox (study_uid);
CREATE INDEX outbox_pending ON outbox (destination, due) WHERE state = 'pending';
CREATE INDEX shadow_scores_by_study ON shadow_scores (study_uid);
CREATE INDEX clinical_values_by_patient ON clinical_values (patient_id);
CREATE INDEX audit_by_study ON audit (study_uid);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',4);
COMMIT;
PRAGMA user_version = 1;
