-- An event with a message is a note on an attempt. One whose job is 0 is about a node, or about one of its GPUs.
ALTER TABLE events ADD COLUMN message TEXT;
ALTER TABLE events ADD COLUMN node BIGINT;
ALTER TABLE events ADD COLUMN gpu BIGINT;

-- The part of `gpu` in which the GPUs were seen to do nothing.
ALTER TABLE ledger ADD COLUMN wasted BIGINT NOT NULL DEFAULT 0;
