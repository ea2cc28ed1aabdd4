-- The first submission that this one repeats, itself or through other copies.
ALTER TABLE submissions ADD COLUMN copy_of BIGINT;
CREATE INDEX submissions_by_original ON submissions (copy_of) WHERE copy_of IS NOT NULL;
