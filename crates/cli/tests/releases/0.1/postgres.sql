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
CREATE TABLE public.history (
    sequence bigint NOT NULL,
    at bigint NOT NULL,
    change text NOT NULL
);
ALTER TABLE public.history ALTER COLUMN sequence ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.history_sequence_seq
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
CREATE TABLE public.leader (
    epoch bigint NOT NULL,
    instance text NOT NULL,
    last_serial bigint NOT NULL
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
    lent bigint NOT NULL
);
CREATE TABLE public.logs (
    job bigint NOT NULL,
    attempt bigint NOT NULL,
    worker bigint NOT NULL,
    start bigint NOT NULL,
    bookmark text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.lore (
    topic text NOT NULL,
    lesson text NOT NULL
);
CREATE TABLE public.nodes (
    id bigint NOT NULL,
    status text NOT NULL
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
    parent bigint
);
CREATE TABLE public.unsettled (
    id bigint NOT NULL
);
COPY public._sqlx_migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	initial	2026-12-29 05:04:54.164467+00	t	\\xdfe855814f1afd16b09ce5db322201006d0972a942c2355dab72f47dbdb2f9256e89a094e5a6a58673590af98436e040	64452147
2	teams	2026-12-29 05:04:54.238556+00	t	\\x04431a9feae85c67936587bd2c1f12196f92fe1bbb2ffd39016a48a1fbff418ec16e48cdfe5c89abbea5889f5ff5bf33	13155133
3	children	2026-12-29 05:04:54.253191+00	t	\\xbf6d23b7941e6dada625b756d7c0a714905a48994e13ecf0b84837c21cf5ff52ca6e8a22e9ccaf197ed6c625285ad041	3164139
4	books	2026-12-29 05:04:54.25867+00	t	\\x1fa8165ce04e11538b83d40b15c3a97f947b7bdf9b3c9f3a22571bd4710362d5723f715ce4324634513b04251c26e5f6	14556736
5	series	2026-12-29 05:04:54.274302+00	t	\\x9aa48dd80f93a624136792923abfcac2ff7521b375e7a354433769f4a7975b1d5a96c5f5f7cf328d8817757e0eb117b0	20240717
6	searches	2026-12-29 05:04:54.297361+00	t	\\x8b4284636e70cebe1694951406cdc1ac9f8c9b8ddc971e320808c7a1001282fa0440a75e31b6c184c05af8fdb2e1b670	16106201
\.
COPY public.audit (sequence, at, user_name, deed) FROM stdin;
1	1798520694373	admin	add node `n-1`
2	1798520694373	admin	add node `n-2`
3	1798520694373	admin	add allocation `main`
4	1798520694373	admin	add queue `default` of `main`
5	1798520694373	admin	add queue `prod` of `main`
6	1798520694373	admin	add queue `shared` of `main`
7	1798520694373	admin	add workspace `vision`
8	1798520694373	admin	add instance type `small`
9	1798520694373	admin	links: changed
10	1798520694373	admin	local settings: changed
11	1798520694373	admin	notebooks settings: changed
12	1798520694373	admin	retention: ended jobs are removed never, and logs by themselves never
13	1798520694373	admin	applied cluster.yaml, which the server was started with
14	1798520695031	admin	notebook nb-73e2f39bf5: started as job 6
15	1798520695818	admin	created user alice: admin=false workspaces=vision projects= account=
16	1798520695843	admin	created token c534f2036ffc for alice
17	1798520695865	admin	created scheduler own for vision, with a new token
18	1798520695887	admin	node n-2: drained=true
19	1798520696269	admin	stopped the server
\.
COPY public.history (sequence, at, change) FROM stdin;
1	1798520694373	{"layout":{"nodes":[{"machine":{"name":"n-1","gpus":4,"model":"a100","cpu":1024000,"memory":17592186044416,"counters":{},"labels":{"rack":"r1"},"region":null,"speed":1000,"contention":0},"declared":true,"retired":false,"slices":[{"queue":2,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]},{"machine":{"name":"n-2","gpus":4,"model":"a100","cpu":1024000,"memory":17592186044416,"counters":{},"labels":{"rack":"r1"},"region":null,"speed":1000,"contention":0},"declared":true,"retired":false,"slices":[{"queue":0,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]}],"allocations":[{"name":"main","retired":false,"project":"default","owner":"admin","region":null,"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0},"takes_new_nodes":true,"workspaces":["vision"],"policies":{"placement":null,"patience":null,"order":"fair","backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null},"node_timeout":300000,"default_queue":0,"shared_queue":1,"terms":[{"from":1798520694373,"project":"default","size":{"gpu":8000,"cpu":2048000,"memory":35184372088832},"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0}}]}],"queues":[{"name":"default","retired":false,"allocation":0,"kind":"default","workspaces":[],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null}},{"name":"shared","retired":false,"allocation":0,"kind":"shared","workspaces":[],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null}},{"name":"prod","retired":false,"allocation":0,"kind":"custom","workspaces":["vision"],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":true,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":86400000,"priorities":null,"limits":null}}],"workspaces":{"vision":{"jobs":{"allocation":null,"queue":null},"notebooks":{"allocation":null,"queue":null}}},"instance_types":{"small":{"gpu":1000,"cpu":2000,"memory":null,"models":[]}},"links":[{"from":"n-1","to":"n-2","rtt_micros":1000,"bits_per_second":10000000000}],"registry":null}}
2	1798520694513	{"submit":{"id":16777216,"spec":{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694513,"shape":{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},"command":3150591375,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null},"priority":"medium","held":false,"waits_for":[],"indices":null}}
3	1798520694513	{"job":[16777216,{"start":[{"node":1,"group":0,"gpus":[0,1]},{"node":1,"group":0,"gpus":[2,3]}]}]}
4	1798520694545	{"job":[16777216,{"worker":[0,"running"]}]}
5	1798520694552	{"job":[16777216,{"worker":[1,"running"]}]}
6	1798520694606	{"submit":{"id":33554432,"spec":{"name":"exit","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":1,"submitted":1798520694606,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},"command":977803622,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":1,"restart_always":false,"array_limit":null},"priority":"shared-medium","held":false,"waits_for":[],"indices":[0,1]}}
7	1798520694606	{"job":[33554433,{"start":[{"node":0,"group":0,"gpus":[0]}]}]}
8	1798520694606	{"job":[33554434,{"start":[{"node":0,"group":0,"gpus":[0]}]}]}
9	1798520694616	{"job":[33554433,{"worker":[0,{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}]}]}
10	1798520694616	{"job":[33554433,{"finish":{"verdict":{"at":1798520694614,"outcome":"succeeded","exit_code":0,"cause":null},"ending":{"at":1798520694614,"state":"succeeded","cause":null}}}]}
11	1798520694616	{"job":[33554434,{"worker":[0,"running"]}]}
12	1798520694633	{"job":[33554434,{"worker":[0,{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}]}]}
13	1798520694633	{"job":[33554434,{"requeue":{"verdict":{"at":1798520694617,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"},"strikes":{"failures":1,"faults":0,"restarts":0,"losses":0,"forfeits":0},"not_before":null}}]}
14	1798520694633	{"job":[33554434,{"start":[{"node":0,"group":0,"gpus":[0]}]}]}
15	1798520694653	{"job":[33554434,{"worker":[0,"running"]}]}
16	1798520694653	{"job":[33554434,{"worker":[0,{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}]}]}
17	1798520694653	{"job":[33554434,{"finish":{"verdict":{"at":1798520694647,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"},"ending":{"at":1798520694647,"state":"failed","cause":"it exited with code 1"}}}]}
18	1798520694737	{"submit":{"id":50331648,"spec":{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":2,"submitted":1798520694737,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},"command":750638486,"predicted":250,"time_limit":1000,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null},"priority":"medium","held":false,"waits_for":[],"indices":null}}
19	1798520694737	{"job":[50331648,{"start":[{"node":0,"group":0,"gpus":[0]}]}]}
20	1798520694754	{"job":[16777216,{"worker":[0,{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}]}]}
21	1798520694754	{"job":[16777216,{"worker":[1,{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}]}]}
22	1798520694754	{"job":[16777216,{"finish":{"verdict":{"at":1798520694749,"outcome":"succeeded","exit_code":0,"cause":null},"ending":{"at":1798520694749,"state":"succeeded","cause":null}}}]}
23	1798520694777	{"job":[50331648,{"worker":[0,"running"]}]}
24	1798520694857	{"submit":{"id":67108864,"spec":{"name":"held","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694857,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":3805315651,"predicted":14,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null},"priority":"medium","held":true,"waits_for":[],"indices":null}}
25	1798520694935	{"submit":{"id":83886080,"spec":{"name":"true","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694935,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":1746510425,"predicted":14,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null},"priority":"medium","held":false,"waits_for":[{"on":67108864,"must_succeed":true}],"indices":null}}
26	1798520695031	{"submit":{"id":100663296,"spec":{"name":"lab","user":"admin","workspace":"vision","kind":"notebook","origin":"submitted","parent":null,"queue":0,"submitted":1798520695031,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":1486838011,"time_limit":null,"max_wait":null,"grace":10000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null},"priority":"high","held":false,"waits_for":[],"indices":null}}
27	1798520695031	{"job":[100663296,{"start":[{"node":1,"group":0,"gpus":[]}]}]}
28	1798520695052	{"job":[100663296,{"worker":[0,"running"]}]}
29	1798520695056	{"job":[100663296,{"worker":[0,{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}]}]}
30	1798520695056	{"job":[100663296,{"finish":{"verdict":{"at":1798520695055,"outcome":"succeeded","exit_code":0,"cause":null},"ending":{"at":1798520695055,"state":"succeeded","cause":null}}}]}
31	1798520695738	{"job":[50331648,{"stop":{"cause":"time_limit","kill_at":1798520725738}}]}
32	1798520695747	{"job":[50331648,{"worker":[0,{"ended":{"exited":{"code":143,"signalled":true,"note":"it died of SIGTERM"}}}]}]}
33	1798520695747	{"job":[50331648,{"finish":{"verdict":{"at":1798520695746,"outcome":"timed_out","exit_code":143,"cause":"it reached its time limit of 1s"},"ending":{"at":1798520695746,"state":"timed_out","cause":"it reached its time limit of 1s"}}}]}
34	1798520695887	{"node":[1,{"down_since":null,"drained":true,"ignore_foreign":false,"foreign":[],"strays":[]}]}
\.
COPY public.jobs (id, serial, state, ended_at, job) FROM stdin;
83886080	5	pending	\N	{"id":83886080,"revision":0,"priority":"medium","held":false,"parked":false,"waits_for":[{"on":67108864,"must_succeed":true}],"not_before":null,"claim":null,"reservation":null,"attempts":[],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694935,"waited":0,"ending":null}
33554433	2	succeeded	1798520694614	{"id":33554433,"revision":3,"priority":"shared-medium","held":false,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[{"number":1,"stamp":2,"started":1798520694606,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"stop":null,"verdict":{"at":1798520694614,"outcome":"succeeded","exit_code":0,"cause":null}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694606,"waited":0,"ending":{"at":1798520694614,"state":"succeeded","cause":null}}
33554434	2	failed	1798520694647	{"id":33554434,"revision":8,"priority":"shared-medium","held":false,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[{"number":1,"stamp":3,"started":1798520694606,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}}],"stop":null,"verdict":{"at":1798520694617,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"}},{"number":2,"stamp":4,"started":1798520694633,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":1,"signalled":false,"note":null}}}}],"stop":null,"verdict":{"at":1798520694647,"outcome":"failed","exit_code":1,"cause":"it exited with code 1"}}],"strikes":{"failures":1,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694633,"waited":0,"ending":{"at":1798520694647,"state":"failed","cause":"it exited with code 1"}}
16777216	1	succeeded	1798520694749	{"id":16777216,"revision":6,"priority":"medium","held":false,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[{"number":1,"stamp":1,"started":1798520694513,"workers":[{"spot":{"node":1,"group":0,"gpus":[0,1]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}},{"spot":{"node":1,"group":0,"gpus":[2,3]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"stop":null,"verdict":{"at":1798520694749,"outcome":"succeeded","exit_code":0,"cause":null}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694513,"waited":0,"ending":{"at":1798520694749,"state":"succeeded","cause":null}}
67108864	4	pending	\N	{"id":67108864,"revision":0,"priority":"medium","held":true,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694857,"waited":0,"ending":null}
100663296	6	succeeded	1798520695055	{"id":100663296,"revision":4,"priority":"high","held":false,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[{"number":1,"stamp":6,"started":1798520695031,"workers":[{"spot":{"node":1,"group":0,"gpus":[]},"phase":{"ended":{"exited":{"code":0,"signalled":false,"note":null}}}}],"stop":null,"verdict":{"at":1798520695055,"outcome":"succeeded","exit_code":0,"cause":null}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520695031,"waited":0,"ending":{"at":1798520695055,"state":"succeeded","cause":null}}
50331648	3	timed_out	1798520695746	{"id":50331648,"revision":5,"priority":"medium","held":false,"parked":false,"waits_for":[],"not_before":null,"claim":null,"reservation":null,"attempts":[{"number":1,"stamp":5,"started":1798520694737,"workers":[{"spot":{"node":0,"group":0,"gpus":[0]},"phase":{"ended":{"exited":{"code":143,"signalled":true,"note":"it died of SIGTERM"}}}}],"stop":{"cause":"time_limit","kill_at":1798520725738},"verdict":{"at":1798520695746,"outcome":"timed_out","exit_code":143,"cause":"it reached its time limit of 1s"}}],"strikes":{"failures":0,"faults":0,"restarts":0,"losses":0,"forfeits":0},"pending_since":1798520694737,"waited":0,"ending":{"at":1798520695746,"state":"timed_out","cause":"it reached its time limit of 1s"}}
\.
COPY public.leader (epoch, instance, last_serial) FROM stdin;
1	4275615f	6
\.
COPY public.lease (epoch, until, address) FROM stdin;
1	-infinity	127.0.0.1:35957
\.
COPY public.ledger (day, queue, term, workspace, user_name, gpu, cpu, borrowed, lost, occupied, lent) FROM stdin;
\.
COPY public.logs (job, attempt, worker, start, bookmark, data) FROM stdin;
\.
COPY public.lore (topic, lesson) FROM stdin;
{"runs":"admin"}	{"runs":[{"traits":[2177258034,977803622,3357065544],"limit":null,"work":8},{"traits":[2177258034,977803622,3357065544],"limit":null,"work":14},{"traits":[245250875,3150591375,3846117534],"limit":null,"work":236},{"traits":[245250875,750638486,3307864443],"limit":1000,"work":null}]}
{"mix":1}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},32],[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},32],[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]]}}
{"mix":2}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},16]]}}
{"mix":0}	{"mix":{"recent":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},48],[{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},16]],"edition":[[{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},48],[{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},16]]}}
{"use":[0,"vision",null]}	{"use":{"mean":[0.0011048173919818737,0.0005810606127170104,0.0],"at":1798520695056}}
{"use":[0,"vision","admin"]}	{"use":{"mean":[0.0011048173919818737,0.0005810606127170104,0.0],"at":1798520695056}}
{"use":[1,"vision",null]}	{"use":{"mean":[0.00003266314363039245,0.0000653262872607849,0.0],"at":1798520695747}}
{"use":[1,"vision","admin"]}	{"use":{"mean":[0.00003266314363039245,0.0000653262872607849,0.0],"at":1798520695747}}
{"use":[2,"vision",null]}	{"use":{"mean":[0.0011575367843761342,0.0023150735687522683,0.0],"at":1798520695747}}
{"use":[2,"vision","admin"]}	{"use":{"mean":[0.0011575367843761342,0.0023150735687522683,0.0],"at":1798520695747}}
\.
COPY public.nodes (id, status) FROM stdin;
1	{"down_since":null,"drained":true,"ignore_foreign":false,"foreign":[],"strays":[]}
\.
COPY public.records (kind, name, value) FROM stdin;
notebooks	nb-73e2f39bf5	{"name":"lab","owner":"admin","workspace":"vision","created":1798520695031,"file":{"name":null,"command":null,"workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":null,"pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null},"rules":{"idle":null,"schedule":null,"low_gpu":null},"job":100663296,"paused":null,"token":"a95c0f5a76273f38d079af1e1a42390d1a4c1d8d0b006abec8cd96465e25b818","key":"43bc5414e185dcaa526c230cd65fe42a98655cdb5551a0516ad24b7f23513f23"}
users	alice	{"admin":false,"workspaces":["vision"],"projects":[],"account":null}
tokens	c534f2036ffc	{"hash":"c534f2036ffca8f5271204b7894e3cd129974d2a6b859432a450c751e3dc542e","user":"alice","name":"laptop","created":1798520695843,"expires":null}
schedulers	own	{"hash":"5950f6d884d1ef72d8855f12c3d50a96ae86bc9b6902fad432c9051533d57e39","workspaces":["vision"],"cap":{"gpu":18446744073709551615,"cpu":18446744073709551615,"memory":18446744073709551615},"max_jobs":10000}
\.
COPY public.secrets (serial, stated, inherited) FROM stdin;
1	{}	\N
2	{}	\N
3	{}	\N
4	{"KEY":"kept"}	\N
5	{}	\N
6	{"JUPYTER_TOKEN":"a95c0f5a76273f38d079af1e1a42390d1a4c1d8d0b006abec8cd96465e25b818"}	\N
\.
COPY public.series (subject, step, start, covered, figures) FROM stdin;
\.
COPY public.server_tokens (server, hash) FROM stdin;
\.
COPY public.settings (name, value) FROM stdin;
layout	{"nodes":[{"machine":{"name":"n-1","gpus":4,"model":"a100","cpu":1024000,"memory":17592186044416,"counters":{},"labels":{"rack":"r1"},"region":null,"speed":1000,"contention":0},"declared":true,"retired":false,"slices":[{"queue":2,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]},{"machine":{"name":"n-2","gpus":4,"model":"a100","cpu":1024000,"memory":17592186044416,"counters":{},"labels":{"rack":"r1"},"region":null,"speed":1000,"contention":0},"declared":true,"retired":false,"slices":[{"queue":0,"part":{"gpus":[0,1,2,3],"cpu":1024000,"memory":17592186044416}}]}],"allocations":[{"name":"main","retired":false,"project":"default","owner":"admin","region":null,"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0},"takes_new_nodes":true,"workspaces":["vision"],"policies":{"placement":null,"patience":null,"order":"fair","backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null},"node_timeout":300000,"default_queue":0,"shared_queue":1,"terms":[{"from":1798520694373,"project":"default","size":{"gpu":8000,"cpu":2048000,"memory":35184372088832},"price":{"currency":"EUR","gpu_hour":3600000000,"cpu_hour":0}}]}],"queues":[{"name":"default","retired":false,"allocation":0,"kind":"default","workspaces":[],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null}},{"name":"shared","retired":false,"allocation":0,"kind":"shared","workspaces":[],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":null,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":null,"priorities":null,"limits":null}},{"name":"prod","retired":false,"allocation":0,"kind":"custom","workspaces":["vision"],"policies":{"placement":null,"patience":null,"order":null,"backfill":null,"borrow":true,"max_grace":null,"half_life":null,"shares":null,"default_time_limit":null,"max_time_limit":86400000,"priorities":null,"limits":null}}],"workspaces":{"vision":{"jobs":{"allocation":null,"queue":null},"notebooks":{"allocation":null,"queue":null}}},"instance_types":{"small":{"gpu":1000,"cpu":2000,"memory":null,"models":[]}},"links":[{"from":"n-1","to":"n-2","rtt_micros":1000,"bits_per_second":10000000000}],"registry":null}
local	{"container_runtime":null,"log_limit":"1048576"}
notebooks	{"command":["true"],"image":null,"url":null}
retention	{"jobs":"forever","logs":null}
signing_key	c8edecc0649bdb4d26bb33a337c92aa34f89bc47194a85fb70785d7e7defeff8
start_file_digest	3702c7ce6e7a509661fbb917e62355fea9a5809afbde63e1f6d2d2b2f64c5b22
\.
COPY public.submissions (serial, name, user_name, workspace, allocation, queue, spec, request, idempotency_key, parent) FROM stdin;
1	sleep	admin	vision	main	default	{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694513,"shape":{"groups":[{"workers":2,"demand":{"size":{"gpu":2000,"cpu":1000,"memory":0}}}]},"command":3150591375,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null}	{"name":null,"description":"a gang","command":"sleep 0.2","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":"2","gpus":"2","gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
2	exit	admin	vision	main	shared	{"name":"exit","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":1,"submitted":1798520694606,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":500,"cpu":1000,"memory":0}}}]},"command":977803622,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":1,"restart_always":false,"array_limit":null}	{"name":null,"command":"exit $ALLOT_ARRAY_INDEX","workspace":"vision","allocation":null,"queue":"shared","priority":null,"workers":null,"gpus":"0.5","gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":"1","restart":null,"after":null,"after_any":null,"array":"0-1","hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
3	sleep	admin	vision	main	prod	{"name":"sleep","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":2,"submitted":1798520694737,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":1000,"cpu":2000,"memory":0}}}]},"command":750638486,"predicted":250,"time_limit":1000,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null}	{"name":null,"command":"sleep 60","workspace":"vision","allocation":null,"queue":"prod","priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":"small","node_selector":{},"time_limit":"1s","max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
4	held	admin	vision	main	default	{"name":"held","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694857,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":3805315651,"predicted":14,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null}	{"name":"held","command":"echo $KEY","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":true,"env":{"KEY":""},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
5	true	admin	vision	main	default	{"name":"true","user":"admin","workspace":"vision","kind":"job","origin":"submitted","parent":null,"queue":0,"submitted":1798520694935,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":1746510425,"predicted":14,"time_limit":null,"max_wait":null,"grace":30000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null}	{"name":null,"command":"true","workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":null,"on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":"4","after_any":null,"array":null,"hold":false,"env":{},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":"/","pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
6	lab	admin	vision	main	default	{"name":"lab","user":"admin","workspace":"vision","kind":"notebook","origin":"submitted","parent":null,"queue":0,"submitted":1798520695031,"shape":{"groups":[{"workers":1,"demand":{"size":{"gpu":0,"cpu":1000,"memory":0}}}]},"command":1486838011,"time_limit":null,"max_wait":null,"grace":10000,"on_preempt":null,"borrow":null,"retries":0,"restart_always":false,"array_limit":null}	{"name":"lab","command":["sh","-c","#!/bin/sh\\n# Starts JupyterLab. The arguments are its port, or nothing for MASTER_PORT, `--` and its command.\\nport=${1:-$MASTER_PORT}\\nshift 2\\ncd \\"${ALLOT_STORAGE:-.}\\" || exit\\n[ -z \\"${ALLOT_STORAGE-}\\" ] || set -- \\"$@\\" --ServerApp.root_dir=\\"$PWD\\"\\n# A socket's path may have only 107 bytes.\\nbase=${TMPDIR:-/tmp}\\n[ ${#base} -le 40 ] || base=/tmp\\n# It holds the token and the kernels' sockets, so it must not be in the storage that a team shares.\\nJUPYTER_RUNTIME_DIR=$(TMPDIR=$base mktemp -d) || exit\\n# A user's own configuration would otherwise come before the token, and these messages would make a busy kernel look idle.\\ncat >\\"$JUPYTER_RUNTIME_DIR/jupyter_server_config.py\\" <<'END'\\nimport os\\nc.IdentityProvider.token = os.environ[\\"JUPYTER_TOKEN\\"]\\nc.MappingKernelManager.untracked_message_types.extend(\\n    [\\"usage_request\\", \\"create_subshell_request\\", \\"delete_subshell_request\\", \\"list_subshell_request\\"]\\n)\\nEND\\nexport JUPYTER_RUNTIME_DIR JUPYTER_CONFIG_PATH=\\"$JUPYTER_RUNTIME_DIR${JUPYTER_CONFIG_PATH:+:$JUPYTER_CONFIG_PATH}\\"\\n# On TCP, anyone on the machine could read a kernel's output.\\nset -- \\"$@\\" --no-browser --allow-root --ip=127.0.0.1 --port=\\"$port\\" --ServerApp.port_retries=0 \\\\\\n    --ServerApp.base_url=/ --ServerApp.allow_remote_access=True --KernelManager.transport=ipc\\n[ $$ != 1 ] || exec \\"$@\\"\\ntrap 'rm -rf \\"$JUPYTER_RUNTIME_DIR\\"' EXIT\\ntrap : TERM\\n\\"$@\\"\\n","notebook","","--","true"],"workspace":"vision","allocation":null,"queue":null,"priority":null,"workers":null,"gpus":null,"gpu_model":null,"cpus":null,"memory":null,"resources":{},"instance_type":null,"node_selector":{},"time_limit":null,"max_wait":null,"grace":"10s","on_preempt":null,"borrow":null,"retries":null,"restart":null,"after":null,"after_any":null,"array":null,"hold":false,"env":{"JUPYTER_TOKEN":""},"inherited_env":null,"inherited_umask":null,"image":null,"workdir":null,"pty":false,"terminal_size":null,"inputs":[],"at":null,"duration":null,"stops_in":null,"checkpoint_every":null,"exit_code":null,"kind":null,"user":null}	\N	\N
\.
COPY public.unsettled (id) FROM stdin;
33554433
33554434
16777216
100663296
50331648
\.
SELECT pg_catalog.setval('public.audit_sequence_seq', 19, true);
SELECT pg_catalog.setval('public.history_sequence_seq', 34, true);
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.ledger
    ADD CONSTRAINT ledger_pkey PRIMARY KEY (day, queue, term, workspace, user_name);
ALTER TABLE ONLY public.logs
    ADD CONSTRAINT logs_pkey PRIMARY KEY (job, attempt, worker, start);
ALTER TABLE ONLY public.lore
    ADD CONSTRAINT lore_pkey PRIMARY KEY (topic);
ALTER TABLE ONLY public.nodes
    ADD CONSTRAINT nodes_pkey PRIMARY KEY (id);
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
CREATE INDEX history_layouts ON public.history USING btree (sequence, at) WHERE (substr(change, 1, 10) = '{"layout":'::text);
CREATE INDEX jobs_by_end ON public.jobs USING btree (ended_at, id) WHERE (ended_at IS NOT NULL);
CREATE INDEX jobs_by_state ON public.jobs USING btree (state, id);
CREATE INDEX jobs_live ON public.jobs USING btree (id) WHERE (ended_at IS NULL);
CREATE INDEX series_by_age ON public.series USING btree (step, start);
CREATE UNIQUE INDEX submissions_by_key ON public.submissions USING btree (user_name, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX submissions_by_name ON public.submissions USING btree (name, serial);
CREATE INDEX submissions_by_user ON public.submissions USING btree (user_name, serial);
CREATE INDEX submissions_by_workspace ON public.submissions USING btree (workspace, serial);
CREATE INDEX submissions_in_brief ON public.submissions USING btree (serial, name, user_name, workspace, allocation, queue);
CREATE TRIGGER job_comes_ended AFTER INSERT ON public.jobs FOR EACH ROW WHEN ((new.ended_at IS NOT NULL)) EXECUTE FUNCTION public.note_ending();
CREATE TRIGGER job_ends AFTER UPDATE OF ended_at ON public.jobs FOR EACH ROW WHEN (((new.ended_at IS NOT NULL) AND (old.ended_at IS NULL))) EXECUTE FUNCTION public.note_ending();
