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
-- Triggers fill it, since during an upgrade a leader of an earlier release goes on ending jobs.
CREATE TABLE unsettled (id BIGINT PRIMARY KEY);
CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO unsettled VALUES (new.id); RETURN NULL; END';
CREATE TRIGGER job_comes_ended AFTER INSERT ON jobs
    FOR EACH ROW WHEN (new.ended_at IS NOT NULL) EXECUTE FUNCTION note_ending();
CREATE TRIGGER job_ends AFTER UPDATE OF ended_at ON jobs
    FOR EACH ROW WHEN (new.ended_at IS NOT NULL AND old.ended_at IS NULL) EXECUTE FUNCTION note_ending();
INSERT INTO unsettled SELECT id FROM jobs WHERE ended_at IS NOT NULL;
