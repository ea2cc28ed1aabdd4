-- The start of a job's command, for searches.
ALTER TABLE submissions ADD COLUMN command TEXT NOT NULL DEFAULT '';
UPDATE submissions SET command = substr(replace(coalesce(substring(request FROM '"command":(.*?),"workspace":'), ''), '","', ' '), 1, 200);
DROP INDEX submissions_in_brief;
CREATE INDEX submissions_in_brief ON submissions (serial, name, user_name, workspace, allocation, queue, command);

-- 1 for a job that has `notify`.
ALTER TABLE submissions ADD COLUMN notifies BIGINT;
CREATE INDEX submissions_that_notify ON submissions (serial) WHERE notifies IS NOT NULL;

CREATE INDEX events_by_job ON events (job, sequence);
