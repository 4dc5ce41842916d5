-- The changes from schema 1 (schema.sql) to schema 2. Existing rows must survive each statement.

-- Higher goes first. See outbox.enqueue_delivery.
ALTER TABLE outbox ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
-- A JSON list of the files of an incomplete delivery that the destination has already stored.
ALTER TABLE outbox ADD COLUMN stored_files TEXT NOT NULL DEFAULT '[]';
DROP INDEX outbox_pending;
CREATE INDEX outbox_pending ON outbox (destination, priority DESC, due) WHERE state = 'pending';

-- See restores.py. The date is in ISO format.
CREATE TABLE restores (date TEXT NOT NULL);
ALTER TABLE studies ADD COLUMN is_reported_since_restore INTEGER NOT NULL DEFAULT 0;
-- SRs of Prognode that a destination holds and this node has no record of issuing.
CREATE TABLE unknown_reports (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    sop_instance_uid TEXT NOT NULL,
    version INTEGER NOT NULL,
    report TEXT NOT NULL,
    PRIMARY KEY (study_uid, sop_instance_uid)
);

-- See patients.py. The hospital's corrections of the patient in a study's files, as JSON.
ALTER TABLE studies ADD COLUMN patient_correction TEXT;
-- The other patients that instances of a study have named. A resolved conflict does not reopen.
CREATE TABLE patient_conflicts (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    patient_id TEXT NOT NULL,
    issuer TEXT NOT NULL,
    patient TEXT NOT NULL,
    is_open INTEGER NOT NULL,
    PRIMARY KEY (study_uid, patient_id, issuer)
);
CREATE TABLE patient_merges (
    old_patient_id TEXT NOT NULL,
    old_issuer TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    issuer TEXT NOT NULL,
    patient TEXT NOT NULL,
    is_forced INTEGER NOT NULL,
    PRIMARY KEY (old_patient_id, old_issuer)
);
CREATE INDEX patient_merges_by_patient ON patient_merges (patient_id);

-- The CRC-32 of the file. NULL for one that was stored under schema 1.
ALTER TABLE instances ADD COLUMN checksum INTEGER;
-- The MR, PET and SEG instances that IOCM rejection notes name, whether or not they were received.
CREATE TABLE rejected_instances (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    sop_instance_uid TEXT NOT NULL,
    series_uid TEXT NOT NULL,
    PRIMARY KEY (study_uid, sop_instance_uid)
) WITHOUT ROWID;
-- Whether the last analysis found all of them rejected.
ALTER TABLE studies ADD COLUMN is_retracted INTEGER NOT NULL DEFAULT 0;

-- Under schema 1, `replay --send` stored a result without its baseline and its clinical table.
ALTER TABLE studies ADD COLUMN has_unstored_inputs INTEGER NOT NULL DEFAULT 0;
UPDATE studies SET has_unstored_inputs = 1 WHERE origin = 'replay';

-- See statistics.py. `scanner` and `predictions` are JSON.
CREATE TABLE result_statistics (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    scanner TEXT NOT NULL,
    lesion_count INTEGER NOT NULL,
    first_reported_at REAL,
    predictions TEXT NOT NULL
);
INSERT INTO result_statistics
SELECT study_uid, '{}', coalesce(json_array_length(findings, '$.lesions'), 0),
    (SELECT min(time) FROM audit WHERE study_uid = results.study_uid AND action = 'reported'),
    (SELECT json_group_array(
        json_array(value ->> 'model', value ->> 'version', value ->> 'withheld', json('{}')))
     FROM json_each(findings, '$.predictions'))
FROM results WHERE json_valid(findings);

-- See reviews.py.
CREATE TABLE acceptances (
    study_uid TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    actor TEXT NOT NULL,
    time REAL NOT NULL,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL
);
CREATE TABLE lesion_rejections (
    study_uid TEXT NOT NULL REFERENCES studies ON DELETE CASCADE,
    actor TEXT NOT NULL,
    time REAL NOT NULL,
    lesion TEXT NOT NULL,
    reason TEXT NOT NULL
);
CREATE INDEX lesion_rejections_by_study ON lesion_rejections (study_uid);

-- See search.py.
CREATE INDEX studies_by_folded_patient ON studies (patient_id COLLATE NOCASE);
CREATE INDEX studies_by_accession ON studies (accession_number COLLATE NOCASE);
CREATE INDEX audit_by_actor ON audit (actor);
CREATE INDEX audit_by_action ON audit (action);
