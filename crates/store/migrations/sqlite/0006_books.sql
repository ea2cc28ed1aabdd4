-- The sums of jobs that have ended, in thousandths of a GPU or a CPU times milliseconds.
CREATE TABLE ledger (
    day BIGINT NOT NULL,
    queue BIGINT NOT NULL,
    term BIGINT NOT NULL,
    workspace TEXT NOT NULL,
    user_name TEXT NOT NULL,
    gpu BIGINT NOT NULL,
    cpu BIGINT NOT NULL,
    borrowed BIGINT NOT NULL,
    lost BIGINT NOT NULL,
    occupied BIGINT NOT NULL,
    lent BIGINT NOT NULL,
    PRIMARY KEY (day, queue, term, workspace, user_name)
);

-- Jobs that have ended and are not yet in the ledger.
CREATE TABLE unsettled (id INTEGER PRIMARY KEY);
CREATE TRIGGER job_comes_ended AFTER INSERT ON jobs WHEN new.ended_at IS NOT NULL
    BEGIN INSERT INTO unsettled VALUES (new.id); END;
CREATE TRIGGER job_ends AFTER UPDATE OF ended_at ON jobs WHEN new.ended_at IS NOT NULL AND old.ended_at IS NULL
    BEGIN INSERT INTO unsettled VALUES (new.id); END;
INSERT INTO unsettled SELECT id FROM jobs WHERE ended_at IS NOT NULL;
