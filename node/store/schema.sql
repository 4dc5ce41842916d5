-- The first schema. It is frozen: later changes are further migrations in database.py.
-- Times are seconds since 1970. Paths are relative to the data folder.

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
CREATE INDEX studies_by_patient ON studies (patient_id);
CREATE INDEX studies_on_worklist ON studies (place, changed_at DESC) WHERE origin != 'prior';
CREATE INDEX studies_with_images ON studies (stored_at) WHERE has_images;

CREATE TABLE instances (
    sop_instance_uid TEXT PRIMARY KEY,
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    analysable INTEGER NOT NULL,
    -- Absent once retention has deleted the file.
    file TEXT
) WITHOUT ROWID;
CREATE INDEX instances_by_study ON instances (study_uid);

-- Only work that is unfinished has a row.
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
CREATE INDEX jobs_due ON jobs (kind, urgent, due) WHERE state != 'failed' AND NOT running;

-- What the pixels gave, before scoring.
CREATE TABLE analyses (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    input_digest TEXT NOT NULL,
    features TEXT NOT NULL,
    subtractions TEXT,
    findings TEXT NOT NULL
);

-- The current result. Version 0 is one that is not sent.
CREATE TABLE results (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL,
    objects TEXT NOT NULL,
    findings TEXT NOT NULL
);

CREATE TABLE issued (sop_instance_uid TEXT PRIMARY KEY) WITHOUT ROWID;

-- The last SR of an erased study, under a digest of the study's UID. The PACS still holds it, so
-- it must be named as predecessor if the study is ever sent again.
CREATE TABLE erased_reports (study TEXT PRIMARY KEY, version INTEGER NOT NULL, report TEXT NOT NULL);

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
CREATE INDEX outbox_by_study ON outbox (study_uid);
CREATE INDEX outbox_pending ON outbox (destination, due) WHERE state = 'pending';

-- What each RIS was last told.
CREATE TABLE alerts (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    destination TEXT NOT NULL,
    was_high INTEGER NOT NULL,
    findings TEXT NOT NULL,
    PRIMARY KEY (study_uid, destination)
);

CREATE TABLE shadow_scores (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    model TEXT NOT NULL,
    prediction TEXT NOT NULL
);
CREATE INDEX shadow_scores_by_study ON shadow_scores (study_uid);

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
CREATE INDEX clinical_values_by_patient ON clinical_values (patient_id);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    study_uid TEXT,
    detail TEXT NOT NULL
);
CREATE INDEX audit_by_study ON audit (study_uid);

CREATE TABLE users (name TEXT PRIMARY KEY, password_hash TEXT NOT NULL, created REAL NOT NULL);

CREATE TABLE sessions (
    token_hash TEXT PRIMARY KEY,
    user TEXT NOT NULL,
    csrf TEXT NOT NULL,
    expires REAL NOT NULL
);
