SELECT pg_catalog.set_config('search_path', '', false);
CREATE FUNCTION public.note_ending() RETURNS trigger
    LANGUAGE plpgsql
    AS $$BEGIN INSERT INTO unsettled VALUES (new.id); RETURN NULL; END$$;
CREATE TABLE public._sqlx_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);
CREATE TABLE public.archive_pieces (
    archive bigint NOT NULL,
    number bigint NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.archives (
    id bigint NOT NULL,
    name text,
    serial bigint,
    pieces bigint NOT NULL,
    touched bigint NOT NULL
);
CREATE TABLE public.audit (
    sequence bigint NOT NULL,
    at bigint NOT NULL,
    user_name text NOT NULL,
    deed text NOT NULL
);
ALTER TABLE public.audit ALTER COLUMN sequence ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.audit_sequence_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.events (
    sequence bigint NOT NULL,
    at bigint NOT NULL,
    job bigint NOT NULL,
    queue bigint NOT NULL,
    state text NOT NULL,
    attempt bigint NOT NULL,
    outcome text,
    waited bigint,
    message text,
    node bigint,
    gpu bigint
);
ALTER TABLE public.events ALTER COLUMN sequence ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.events_sequence_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.jobs (
    id bigint NOT NULL,
    serial bigint NOT NULL,
    state text NOT NULL,
    ended_at bigint,
    job text NOT NULL
);
CREATE TABLE public.layout (
    kind text NOT NULL,
    name text NOT NULL,
    record text NOT NULL
);
CREATE TABLE public.leader (
    epoch bigint NOT NULL,
    instance text NOT NULL,
    last_serial bigint NOT NULL,
    last_commit bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.lease (
    epoch bigint NOT NULL,
    until timestamp with time zone NOT NULL,
    address text NOT NULL
);
CREATE TABLE public.ledger (
    day bigint NOT NULL,
    queue bigint NOT NULL,
    term bigint NOT NULL,
    workspace text NOT NULL,
    user_name text NOT NULL,
    gpu bigint NOT NULL,
    cpu bigint NOT NULL,
    borrowed bigint NOT NULL,
    lost bigint NOT NULL,
    occupied bigint NOT NULL,
    lent bigint NOT NULL,
    wasted bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.logs (
    job bigint NOT NULL,
    attempt bigint NOT NULL,
    worker bigint NOT NULL,
    start bigint NOT NULL,
    bookmark text NOT NULL,
    data bytea NOT NULL,
    marks bytea
);
CREATE TABLE public.lore (
    topic text NOT NULL,
    lesson text NOT NULL
);
CREATE TABLE public.nodes (
    id bigint NOT NULL,
    status text NOT NULL
);
CREATE TABLE public.ownership (
    sequence bigint NOT NULL,
    node bigint NOT NULL,
    since bigint NOT NULL,
    slices text NOT NULL
);
ALTER TABLE public.ownership ALTER COLUMN sequence ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.ownership_sequence_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.records (
    kind text NOT NULL,
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.secrets (
    serial bigint NOT NULL,
    stated text NOT NULL,
    inherited text
);
CREATE TABLE public.series (
    subject text NOT NULL,
    step bigint NOT NULL,
    start bigint NOT NULL,
    covered bigint NOT NULL,
    figures text NOT NULL
);
CREATE TABLE public.server_tokens (
    server text NOT NULL,
    hash text NOT NULL
);
CREATE TABLE public.settings (
    name text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.submissions (
    serial bigint NOT NULL,
    name text NOT NULL,
    user_name text NOT NULL,
    workspace text NOT NULL,
    allocation text NOT NULL,
    queue text NOT NULL,
    spec text NOT NULL,
    request text NOT NULL,
    idempotency_key text,
    parent bigint,
    copy_of bigint,
    command text DEFAULT ''::text NOT NULL,
    notifies bigint,
    snapshot text,
    detach_timeout bigint
);
CREATE TABLE public.unsettled (
    id bigint NOT NULL
);
COPY public._sqlx_migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	initial	2026-12-31 11:55:04.638834+00	t	\\xdfe855814f1afd16b09ce5db322201006d0972a942c2355dab72f47dbdb2f9256e89a094e5a6a58673590af98436e040	31463803
2	teams	2026-12-31 11:55:04.671882+00	t	\\x04431a9feae85c67936587bd2c1f12196f92fe1bbb2ffd39016a48a1fbff418ec16e48cdfe5c89abbea5889f5ff5bf33	8204527
3	children	2026-12-31 11:55:04.680875+00	t	\\xbf6d23b7941e6dada625b756d7c0a714905a48994e13ecf0b84837c21cf5ff52ca6e8a22e9ccaf197ed6c625285ad041	1537788
4	books	2026-12-31 11:55:04.683079+00	t	\\x1fa8165ce04e11538b83d40b15c3a97f947b7bdf9b3c9f3a22571bd4710362d5723f715ce4324634513b04251c26e5f6	9788923
5	series	2026-12-31 11:55:04.693703+00	t	\\x9aa48dd80f93a624136792923abfcac2ff7521b375e7a354433769f4a7975b1d5a96c5f5f7cf328d8817757e0eb117b0	5326891
6	searches	2026-12-31 11:55:04.699765+00	t	\\x8b4284636e70cebe1694951406cdc1ac9f8c9b8ddc971e320808c7a1001282fa0440a75e31b6c184c05af8fdb2e1b670	7762309
7	copies	2026-12-31 11:55:04.708302+00	t	\\xebe8e32aad5beac15c0e5d3baeb90f90488b5dd6e1e693aeb9a40b595c61f6ffbc7f8ffc1f79b64c98e7402852b54d6a	2500350
8	layout_rows	2026-12-31 11:55:04.711404+00	t	\\x25290877dee861d414d8ec7889683a2f3bd4c97310948f7174d79dd0900a90c01eb17f6b845e8227ac7853475e747ebb	10107348
9	commands	2026-12-31 11:55:04.722269+00	t	\\x9819adf421e402c82b8bceb9969e16117777fd4c7afd8240ad7454d494379ae145d04445c30212d2118222ee33df671c	7284575
10	archives	2026-12-31 11:55:04.730276+00	t	\\x004b3da0831fab5a47fa18b724c76b9be380e1e7d097cc77846a94eda2602526a5d72bc7327933f1eb5cf70d7d08322a	9743297
11	health	2026-12-31 11:55:04.740766+00	t	\\xabefad0c725407fb880c6f26d4632a6dfe47b6604b4a3ab8953282ff7a96846a72efa8a57b11f3a2dc5d79e3f5507d05	2144173
\.
COPY public.archive_pieces (archive, number, data) FROM stdin;
\.
COPY public.archives (id, name, serial, pieces, touched) FROM stdin;
\.
COPY public.audit (sequence, at, user_name, deed) FROM stdin;
1	1798718104830	admin	add node `n-1`
2	1798718104830	admin	add node `n-2`
3	1798718104830	admin	add allocation `main`
4	1798718104830	admin	add queue `default` of `main`
5	1798718104830	admin	add queue `prod` of `main`
6	1798718104830	admin	add queue `shared` of `main`
7	1798718104830	admin	add workspace `vision`
8	1798718104830	admin	add instance type `small`
9	1798718104830	admin	links: changed
10	1798718104830	admin	local settings: changed
11	1798718104830	admin	notebooks settings: changed
12	1798718104830	admin	retention: ended jobs are removed never, and logs by themselves never
13	1798718104830	admin	applied cluster.yaml, which the server was started with
14	1798718105293	admin	notebook nb-41afb43f60: started as job 6
15	1798718106183	admin	created user alice: admin=false workspaces=vision projects= account=
16	1798718106207	admin	created token 2678c5eeab58 for alice
17	1798718106239	admin	created scheduler own for vision, with a new token
18	1798718106271	admin	node n-2: drained=true
19	1798718106564	admin	stopped the server
\.
COPY public.events (sequence, at, job, queue, state, attempt, outcome, waited, message, node, gpu) FROM stdin;
1	1798718104944	16777216	0	pending	0	\N	\N	\N	\N	\N
2	1798718104944	16777216	0	starting	1	\N	0	\N	\N	\N
3	1798718104979	16777216	0	running	1	\N	\N	\N	\N	\N
4	1798718105005	33554432	1	pending	0	\N	\N	\N	\N	\N
5	1798718105005	33554433	1	starting	1	\N	0	\N	\N	\N
6	1798718105005	33554434	1	starting	1	\N	0	\N	\N	\N
7	1798718105023	33554433	1	running	1	\N	\N	\N	\N	\N
8	1798718105023	33554433	1	succeeded	1	succeeded	\N	\N	\N	\N
9	1798718105039	33554434	1	running	1	\N	\N	\N	\N	\N
10	1798718105039	33554434	1	pending	1	failed	\N	\N	\N	\N
11	1798718105039	33554434	1	starting	2	\N	0	\N	\N	\N
12	1798718105050	33554434	1	running	2	\N	\N	\N	\N	\N
13	1798718105053	33554434	1	failed	2	failed	\N	\N	\N	\N
14	1798718105098	50331648	2	pending	0	\N	\N	\N	\N	\N
15	1798718105098	50331648	2	starting	1	\N	0	\N	\N	\N
16	1798718105117	50331648	2	running	1	\N	\N	\N	\N	\N
17	1798718105162	67108864	0	pending	0	\N	\N	\N	\N	\N
18	1798718105184	16777216	0	succeeded	1	succeeded	\N	\N	\N	\N
19	1798718105225	83886080	0	pending	0	\N	\N	\N	\N	\N
20	1798718105293	100663296	0	pending	0	\N	\N	\N	\N	\N
21	1798718105293	100663296	0	starting	1	\N	0	\N	\N	\N
22	1798718105308	100663296	0	running	1	\N	\N	\N	\N	\N
23	1798718105317	100663296	0	succeeded	1	succeeded	\N	\N	\N	\N
24	1798718106103	50331648	2	stopping	1	timed_out	\N	\N	\N	\N
25	1798718106115	50331648	2	timed_out	1	timed_out	\N	\N	\N	\N
\.
COPY public.jobs (id, serial, state, ended_at, job) FROM stdin;
33554433	2	succeeded	1798718105021	{"id":33554433,"revision":4,"priority":"shared-medium","held":false,"parked":false,"waits_for":[],"attempts":[{"number":1,"stamp":2,"started":1798718105005,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"verdict":{"at":1798718105021,"outcome":"succeeded","exit_code":0}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105005,"waited":0,"ending":{"at":1798718105021,"state":"succeeded"}}
33554434	2	failed	1798718105051	{"id":33554434,"revision":9,"priority":"shared-medium","held":false,"parked":false,"waits_for":[],"attempts":[{"number":1,"stamp":3,"started":1798718105005,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}}],"verdict":{"at":1798718105027,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"}},{"number":2,"stamp":4,"started":1798718105039,"workers":[{"spot":{"node":0,"group":0,"gpus":[1]},"phase":{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}}],"verdict":{"at":1798718105051,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"}}],"strikes":{"failures":1,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105039,"waited":0,"ending":{"at":1798718105051,"state":"failed","cause":"it exited with code 1"}}
67108864	4	pending	\N	{"id":67108864,"revision":0,"priority":"medium","held":true,"parked":false,"waits_for":[],"attempts":[],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105162,"waited":0}
100663296	6	succeeded	1798718105316	{"id":100663296,"revision":4,"priority":"high","held":false,"parked":false,"waits_for":[],"attempts":[{"number":1,"stamp":6,"started":1798718105293,"workers":[{"spot":{"node":1,"group":0,"gpus":[]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"verdict":{"at":1798718105316,"outcome":"succeeded","exit_code":0}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105293,"waited":0,"ending":{"at":1798718105316,"state":"succeeded"}}
16777216	1	succeeded	1798718105178	{"id":16777216,"revision":6,"priority":"medium","held":false,"parked":false,"waits_for":[],"attempts":[{"number":1,"stamp":1,"started":1798718104944,"workers":[{"spot":{"node":1,"group":0,"gpus":[0,1]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}},{"spot":{"node":1,"group":0,"gpus":[2,3]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"verdict":{"at":1798718105178,"outcome":"succeeded","exit_code":0}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718104944,"waited":0,"ending":{"at":1798718105178,"state":"succeeded"}}
83886080	5	pending	\N	{"id":83886080,"revision":0,"priority":"medium","held":false,"parked":false,"waits_for":[{"on":67108864,"must_succeed":true}],"attempts":[],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105225,"waited":0}
50331648	3	timed_out	1798718106113	{"id":50331648,"revision":5,"priority":"medium","held":false,"parked":false,"waits_for":[],"attempts":[{"number":1,"stamp":5,"started":1798718105098,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":143,"signalled":true,"note":"it died of SIGTERM"}}}}],"stop":{"cause":"time_limit","kill_at":1798718136103},"verdict":{"at":1798718106113,"outcome":"timed_out","exit_code":143,"cause":"it reached its time limit of 1s"}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0},"pending_since":1798718105098,"waited":0,"ending":{"at":1798718106113,"state":"timed_out","cause":"it reached its time limit of 1s"}}
\.
COPY public.layout (kind, name, record) FROM stdin;
node	0	{"machine":{"name":"n-1","gpus":4,"cpu":1024000,"memory":17592186044416,"speed":1000,"model":"a100","labels":{"rack":"r1"}},"declared":true,"retired":false,"slices":[{"queue":2,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]}
node	1	{"machine":{"name":"n-2","gpus":4,"cpu":1024000,"memory":17592186044416,"speed":1000,"model":"a100","labels":{"rack":"r1"}},"declared":true,"retired":false,"slices":[{"queue":0,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]}
allocation	0	{"name":"main","retired":false,"project":"default","owner":"admin","takes_new_nodes":true,"workspaces":["vision"],"policies":{"order":"fair"},"node_timeout":300000,"default_queue":0,"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0},"shared_queue":1}
term	0/0	{"from":1798718104830,"project":"default","size":{"gpu":8000,"cpu":2048000,"memory":35184372088832},"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0}}
queue	0	{"name":"default","retired":false,"allocation":0,"kind":"default","workspaces":[],"policies":{}}
queue	1	{"name":"shared","retired":false,"allocation":0,"kind":"shared","workspaces":[],"policies":{}}
queue	2	{"name":"prod","retired":false,"allocation":0,"kind":"custom","workspaces":["vision"],"policies":{"borrow":true,"max_time_limit":86400000},"size":{"gpu":4000}}
workspace	vision	{"jobs":{},"notebooks":{}}
instance_type	small	{"models":[],"gpu":1000,"cpu":2000}
link	0	{"from":"n-1","to":"n-2","rtt_micros":1000,"bits_per_second":10000000000}
\.
COPY public.leader (epoch, instance, last_serial, last_commit) FROM stdin;
1	892b30ff	6	1798718106564
\.
COPY public.lease (epoch, until, address) FROM stdin;
1	-infinity	127.0.0.1:39817
\.
COPY public.ledger (day, queue, term, workspace, user_name, gpu, cpu, borrowed, lost, occupied, lent, wasted) FROM stdin;
\.
COPY public.logs (job, attempt, worker, start, bookmark, data, marks) FROM stdin;
\.
COPY public.lore (topic, lesson) FROM stdin;
{"runs":"admin"}	{"runs":[{"traits":[2177258034,977803622,3357065544],"work":16},{"traits":[2177258034,977803622,3357065544],"work":12},{"traits":[245250875,3150591375,3846117534],"work":234},{"traits":[245250875,750638486,3307864443],"limit":1000}]}
{"mix":1}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},32],[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},32],[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]]}}
{"mix":2}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]]}}
{"mix":0}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},48],[{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},48],[{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},16]]}}
{"use":[0,"vision",null]}	{"use":{"mean":[0.001100233300444097,0.0005776224904820992,0.0],"at":1798718105317}}
{"use":[0,"vision","admin"]}	{"use":{"mean":[0.001100233300444097,0.0005776224904820992,0.0],"at":1798718105317}}
{"use":[1,"vision",null]}	{"use":{"mean":[0.00003782048345248541,0.00007564096690497082,0.0],"at":1798718106115}}
{"use":[1,"vision","admin"]}	{"use":{"mean":[0.00003782048345248541,0.00007564096690497082,0.0],"at":1798718106115}}
{"use":[2,"vision",null]}	{"use":{"mean":[0.0011655593119712648,0.0023311186239425297,0.0],"at":1798718106115}}
{"use":[2,"vision","admin"]}	{"use":{"mean":[0.0011655593119712648,0.0023311186239425297,0.0],"at":1798718106115}}
\.
COPY public.nodes (id, status) FROM stdin;
0	{"drained":false,"ignore_foreign":false,"slight_suspicions":[{"gpu":0,"program":2916492067,"until":1798718135039}]}
1	{"drained":true,"ignore_foreign":false}
\.
COPY public.ownership (sequence, node, since, slices) FROM stdin;
1	0	1798718104830	[{"queue":2,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]
2	1	1798718104830	[{"queue":0,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]
\.
COPY public.records (kind, name, value) FROM stdin;
notebooks	nb-41afb43f60	{"name":"lab","owner":"admin","workspace":"vision","created":1798718105292,"file":{"after":null,"after_any":null,"allocation":null,"array":null,"borrow":null,"command":null,"cpus":null,"env":{},"gpu_model":null,"gpus":null,"grace":null,"hold":false,"image":null,"inherited_env":null,"inherited_umask":null,"inputs":[],"instance_type":null,"max_wait":null,"memory":null,"name":null,"node_selector":{},"on_preempt":null,"priority":null,"pty":false,"queue":null,"resources":{},"restart":null,"retries":null,"terminal_size":null,"time_limit":null,"workdir":null,"workers":null,"workspace":"vision"},"rules":{"idle":null,"schedule":null,"low_gpu":null},"job":100663296,"paused":null,"token":"bc25ccc1f4428c3a9e901e8cff32eba9d9f7a463f9cc60dd64193e37a57ee96e","key":"5ca26caa53ae8af3ddb9a056256a8d843f6f26f95e9c4100d5485717295144da"}
consents	shared_account	"admin"
users	alice	{"admin":false,"workspaces":["vision"],"projects":[],"account":null}
tokens	2678c5eeab58	{"hash":"2678c5eeab58510903ec89e6949f4379837ae52c45d924e826254db550052913","user":"alice","name":"laptop","created":1798718106207,"expires":null,"parent":null}
schedulers	own	{"hash":"67c0f52dc55e4480f264c19d07fb88d855085edbab5d6a20a009a7ba5f19e8ed","parent":null,"workspaces":["vision"],"cap":{"gpu":18446744073709551615,"cpu":18446744073709551615,"memory":18446744073709551615},"max_jobs":10000}
\.
COPY public.secrets (serial, stated, inherited) FROM stdin;
1	{}	\N
2	{}	\N
3	{}	\N
4	{"KEY":"kept"}	\N
5	{}	\N
6	{"JUPYTER_TOKEN":"bc25ccc1f4428c3a9e901e8cff32eba9d9f7a463f9cc60dd64193e37a57ee96e"}	\N
\.
COPY public.series (subject, step, start, covered, figures) FROM stdin;
\.
COPY public.server_tokens (server, hash) FROM stdin;
\.
COPY public.settings (name, value) FROM stdin;
certificate	["-----BEGIN CERTIFICATE-----\\nMIIBxTCCAUqgAwIBAgIUWKR/2WVfXVW4P7TtwN2WaCHHPhswCgYIKoZIzj0EAwMw\\nITEfMB0GA1UEAwwWcmNnZW4gc2VsZiBzaWduZWQgY2VydDAgFw03NTAxMDEwMDAw\\nMDBaGA80MDk2MDEwMTAwMDAwMFowITEfMB0GA1UEAwwWcmNnZW4gc2VsZiBzaWdu\\nZWQgY2VydDB2MBAGByqGSM49AgEGBSuBBAAiA2IABARoN6rmLsR/OGlyeeXMOdJ0\\n5VBjpDwjA4rLeIkNK7XWcd/J67nWFJWLTQo8iUmSQ2mhWIwTnjWmkHndV5iKx9Dy\\nAkjbT+a0HUl6Ezar/YnrmCB8gUhUDM1hZWopI5E6CqNBMD8wPQYDVR0RBDYwNIIL\\nKi5sb2NhbGhvc3SHBH8AAAGHEAAAAAAAAAAAAAAAAAAAAAGCCWxvY2FsaG9zdIIC\\ndm0wCgYIKoZIzj0EAwMDaQAwZgIxANID7dMPU2QOF+Cr6pNCKhjDqqTetzafpMTC\\n+dbcN9vVKDal0Nl8AcUCd6IL1q2IDwIxAN2lj7ms3sKVy8QJC1pHkUMKRkUDr6wy\\n5RwSgBpu0jItEpqSwEbBQLY0bTgrv38cnw==\\n-----END CERTIFICATE-----\\n","-----BEGIN PRIVATE KEY-----\\nMIG2AgEAMBAGByqGSM49AgEGBSuBBAAiBIGeMIGbAgEBBDCqgl4Bxst8Zk1OY1hR\\nPrxc8R60cs30MunOwXw61HxGX6MIRRPx3Wz1XYzwC+BoK3GhZANiAAQEaDeq5i7E\\nfzhpcnnlzDnSdOVQY6Q8IwOKy3iJDSu11nHfyeu51hSVi00KPIlJkkNpoViME541\\nppB53VeYisfQ8gJI20/mtB1JehM2q/2J65ggfIFIVAzNYWVqKSOROgo=\\n-----END PRIVATE KEY-----\\n"]
layout	in the table `layout`
clock	{"boot_id":"97a8d504-09d4-49b8-9a08-2456e5668f85","boot_time":1798698575867}
local	{"container_runtime":null,"log_limit":"1048576"}
notebooks	{"command":["true"],"image":null,"url":null}
retention	{"jobs":"forever","logs":null}
signing_key	dc1bead3b08ad9fbea51f9824824d061c381c4d780ce02ac5274c8585cce9c7c
sizes_recalled	true
start_file_digest	3702c7ce6e7a509661fbb917e62355fea9a5809afbde63e1f6d2d2b2f64c5b22
\.
COPY public.submissions (serial, name, user_name, workspace, allocation, queue, spec, request, idempotency_key, parent, copy_of, command, notifies, snapshot, detach_timeout) FROM stdin;
1	sleep	admin	vision	main	default	{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","queue":0,"submitted":1798718104944,"shape":{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},"grace":30000,"retries":0,"restart_always":false,"command":3150591375,"program":984484908}	{"name":null,"description":"a gang","command":"sleep 0.2","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":"2","gpus":"2","gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"required_paths":["/","/bin/sh"]}	\N	\N	\N	/bin/sh -c sleep 0.2 	\N	\N	\N
2	exit	admin	vision	main	shared	{"name":"exit","user":"admin","workspace":"vision","kind":"job","origin":"submitted","queue":1,"submitted":1798718105005,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},"grace":30000,"retries":1,"restart_always":false,"command":977803622,"program":2916492067}	{"name":null,"command":"exit $ALLOT_ARRAY_INDEX","workspace":"vision","allocation":null,"queue":"shared","priority":null,"workers":null,"gpus":"0.5","gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":"1","restart":null,"after":null,"after_any":null,"array":"0-1","hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"required_paths":["/","/bin/sh"]}	\N	\N	\N	/bin/sh -c exit $ALLOT_ARRAY_INDEX 	\N	\N	\N
3	sleep	admin	vision	main	prod	{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","queue":2,"submitted":1798718105098,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},"grace":30000,"retries":0,"restart_always":false,"command":750638486,"program":984484908,"predicted":250,"time_limit":1000,"is_brief":true}	{"name":null,"command":"sleep 60","workspace":"vision","allocation":null,"queue":"prod","priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":"small","node_selector":{},"time_limit":"1s","max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"required_paths":["/","/bin/sh"]}	\N	\N	\N	/bin/sh -c sleep 60 	\N	\N	\N
4	held	admin	vision	main	default	{"name":"held","user":"admin","workspace":"vision","kind":"job","origin":"submitted","queue":0,"submitted":1798718105162,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"grace":30000,"retries":0,"restart_always":false,"command":3805315651,"program":1934311689,"predicted":12,"is_brief":true}	{"name":"held","command":"echo $KEY","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":true,"env":{"KEY":""},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"required_paths":["/","/bin/sh"]}	\N	\N	\N	/bin/sh -c echo $KEY 	\N	\N	\N
5	true	admin	vision	main	default	{"name":"true","user":"admin","workspace":"vision","kind":"job","origin":"submitted","queue":0,"submitted":1798718105225,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"grace":30000,"retries":0,"restart_always":false,"command":1746510425,"program":1448677693,"predicted":16,"is_brief":true}	{"name":null,"command":"true","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":"4","after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"required_paths":["/","/bin/sh"]}	\N	\N	\N	/bin/sh -c true 	\N	\N	\N
6	lab	admin	vision	main	default	{"name":"lab","user":"admin","workspace":"vision","kind":"notebook","origin":"submitted","queue":0,"submitted":1798718105293,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"grace":10000,"retries":0,"restart_always":false,"command":2404959039,"program":3243251020}	{"name":"lab","command":["sh","-c","#!/bin/sh\\n# Starts JupyterLab. The arguments are its port, or nothing for MASTER_PORT, `--` and its command.\\nport=${1:-$MASTER_PORT}\\nshift 2\\n# What is run in a cell needs a port other than Jupyter's.\\nexport MASTER_PORT=\\"$PET_MASTER_PORT\\"\\ncd \\"${ALLOT_STORAGE:-.}\\" || exit\\n[ -z \\"${ALLOT_STORAGE-}\\" ] || set -- \\"$@\\" --ServerApp.root_dir=\\"$PWD\\"\\n# A socket's path may have only 107 bytes.\\nbase=${TMPDIR:-/tmp}\\n[ ${#base} -le 40 ] || base=/tmp\\n# It holds the token and the kernels' sockets, so it must not be in the storage that a team shares.\\nJUPYTER_RUNTIME_DIR=$(TMPDIR=$base mktemp -d) || exit\\n# A user's own configuration would otherwise come before the token, and these messages would make a busy kernel look idle.\\ncat >\\"$JUPYTER_RUNTIME_DIR/jupyter_server_config.py\\" <<'END'\\nimport os\\nc.IdentityProvider.token = os.environ[\\"JUPYTER_TOKEN\\"]\\nc.MappingKernelManager.untracked_message_types.extend(\\n    [\\"usage_request\\", \\"create_subshell_request\\", \\"delete_subshell_request\\", \\"list_subshell_request\\"]\\n)\\nEND\\nexport JUPYTER_RUNTIME_DIR JUPYTER_CONFIG_PATH=\\"$JUPYTER_RUNTIME_DIR${JUPYTER_CONFIG_PATH:+:$JUPYTER_CONFIG_PATH}\\"\\n# On TCP, anyone on the machine could read a kernel's output.\\nset -- \\"$@\\" --no-browser --allow-root --ip=127.0.0.1 --port=\\"$port\\" --ServerApp.port_retries=0 \\\\\\n    --ServerApp.base_url=/ --ServerApp.allow_remote_access=True --KernelManager.transport=ipc\\ntrap 'rm -rf \\"$JUPYTER_RUNTIME_DIR\\"' EXIT\\ntrap : TERM\\n\\"$@\\"\\n","notebook","","--","true"],"workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":"10s","on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{"JUPYTER_TOKEN":""},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":null,"pty":false,"terminal_size":null,"inputs":[],"required_paths":["/usr/bin/sh"]}	\N	\N	\N	sh -c #!/bin/sh\n# Starts JupyterLab. The arguments are its port, or nothing for MASTER_PORT, `--` and its command.\nport=${1:-$MASTER_PORT}\nshift 2\n# What is run in a cell needs a port other than Jupyt	\N	\N	\N
\.
COPY public.unsettled (id) FROM stdin;
33554433
33554434
16777216
100663296
50331648
\.
SELECT pg_catalog.setval('public.audit_sequence_seq', 19, true);
SELECT pg_catalog.setval('public.events_sequence_seq', 25, true);
SELECT pg_catalog.setval('public.ownership_sequence_seq', 2, true);
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.archive_pieces
    ADD CONSTRAINT archive_pieces_pkey PRIMARY KEY (archive, number);
ALTER TABLE ONLY public.archives
    ADD CONSTRAINT archives_name_key UNIQUE (name);
ALTER TABLE ONLY public.archives
    ADD CONSTRAINT archives_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.layout
    ADD CONSTRAINT layout_pkey PRIMARY KEY (kind, name);
ALTER TABLE ONLY public.ledger
    ADD CONSTRAINT ledger_pkey PRIMARY KEY (day, queue, term, workspace, user_name);
ALTER TABLE ONLY public.logs
    ADD CONSTRAINT logs_pkey PRIMARY KEY (job, attempt, worker, start);
ALTER TABLE ONLY public.lore
    ADD CONSTRAINT lore_pkey PRIMARY KEY (topic);
ALTER TABLE ONLY public.nodes
    ADD CONSTRAINT nodes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.ownership
    ADD CONSTRAINT ownership_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (kind, name);
ALTER TABLE ONLY public.secrets
    ADD CONSTRAINT secrets_pkey PRIMARY KEY (serial);
ALTER TABLE ONLY public.series
    ADD CONSTRAINT series_pkey PRIMARY KEY (subject, step, start);
ALTER TABLE ONLY public.server_tokens
    ADD CONSTRAINT server_tokens_pkey PRIMARY KEY (server);
ALTER TABLE ONLY public.settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.submissions
    ADD CONSTRAINT submissions_pkey PRIMARY KEY (serial);
ALTER TABLE ONLY public.unsettled
    ADD CONSTRAINT unsettled_pkey PRIMARY KEY (id);
CREATE INDEX events_by_job ON public.events USING btree (job, sequence);
CREATE INDEX jobs_by_end ON public.jobs USING btree (ended_at, id) WHERE (ended_at IS NOT NULL);
CREATE INDEX jobs_by_state ON public.jobs USING btree (state, id);
CREATE INDEX jobs_live ON public.jobs USING btree (id) WHERE (ended_at IS NULL);
CREATE INDEX series_by_age ON public.series USING btree (step, start);
CREATE UNIQUE INDEX submissions_by_key ON public.submissions USING btree (user_name, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX submissions_by_name ON public.submissions USING btree (name, serial);
CREATE INDEX submissions_by_original ON public.submissions USING btree (copy_of) WHERE (copy_of IS NOT NULL);
CREATE INDEX submissions_by_snapshot ON public.submissions USING btree (snapshot) WHERE (snapshot IS NOT NULL);
CREATE INDEX submissions_by_user ON public.submissions USING btree (user_name, serial);
CREATE INDEX submissions_by_workspace ON public.submissions USING btree (workspace, serial);
CREATE INDEX submissions_in_brief ON public.submissions USING btree (serial, name, user_name, workspace, allocation, queue, command);
CREATE INDEX submissions_that_notify ON public.submissions USING btree (serial) WHERE (notifies IS NOT NULL);
CREATE INDEX submissions_with_clients ON public.submissions USING btree (serial) WHERE (detach_timeout IS NOT NULL);
CREATE TRIGGER job_comes_ended AFTER INSERT ON public.jobs FOR EACH ROW WHEN ((new.ended_at IS NOT NULL)) EXECUTE FUNCTION public.note_ending();
CREATE TRIGGER job_ends AFTER UPDATE OF ended_at ON public.jobs FOR EACH ROW WHEN (((new.ended_at IS NOT NULL) AND (old.ended_at IS NULL))) EXECUTE FUNCTION public.note_ending();
