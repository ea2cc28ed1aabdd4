CREATE INDEX jobs_by_state ON jobs (state, id);
CREATE INDEX jobs_by_end ON jobs (ended_at, id) WHERE ended_at IS NOT NULL;
CREATE INDEX submissions_by_user ON submissions (user_name, serial);
CREATE INDEX submissions_by_workspace ON submissions (workspace, serial);
CREATE INDEX submissions_by_name ON submissions (name, serial);
-- For the other filters, which go through all submissions but need not read their wide rows.
CREATE INDEX submissions_in_brief ON submissions (serial, name, user_name, workspace, allocation, queue);
