"""Scripts, compose files and manifests as people write them."""

import textwrap

import pytest

import kvsim
from tests.importing.helpers import command, is_warned, settings_at

QWEN = "Qwen/Qwen3-32B"
SERVE = f"vllm serve {QWEN}"
IMAGE = "vllm/vllm-openai:v0.27.0"
NIXL = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'"""
LMCACHE = """--kv-transfer-config '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'"""
TP2, ONE, FOUR = {"serving.tp": 2}, {"serving.workers": 1}, {"serving.workers": 4}


@pytest.fixture
def read(tmp_path):
    def read(text, name="serve.sh", beside=(), selector="", **options):
        for other, content in {name: text, **dict(beside)}.items():
            (tmp_path / other).write_text(textwrap.dedent(content))
        return command(f"{tmp_path / name}{selector}", **options)

    return read


def has(scenario, wanted):
    settings = {"serving.workers": 1} | settings_at(scenario, 8)
    return {key: settings.get(key) for key in wanted} == wanted or pytest.fail(f"{wanted} in {settings}")


SCRIPTS = {
    "a list": (f"for p in 1 2 3 4; do {SERVE} --port 800$p & done; wait", FOUR),
    "seq": (f"N=4\nfor i in $(seq 0 $((N - 1)))\ndo\n {SERVE} --port $((8000 + i)) &\ndone", FOUR),
    "braces": (
        f"for i in {{0..3}}; do CUDA_VISIBLE_DEVICES=$i python -m dynamo.vllm --model {QWEN} & done",
        FOUR,
    ),
    "counting": (f"N=4; for ((i = 0; i < N; i++)); do {SERVE} --port 800$i & done", FOUR),
    "an array's items": (f'P=(1 2 3 4); for p in "${{P[@]}}"; do {SERVE} --port ${{p}}000 & done', FOUR),
    "nested": (f"for a in 1 2; do for b in 1 2; do {SERVE} --port 80$a$b & done; done", FOUR),
    "restarts": (f"for c in 8 16; do {SERVE} -tp 2 > $c.log & kill $!; done", TP2 | {"serving.workers": 1}),
    "forever": (f"while true; do {SERVE} -tp 2; done", TP2 | {"serving.workers": 1}),
    "the same again": (f"for i in 1 2 3 4; do srun {SERVE} & sleep 1; done", FOUR),
    "either branch": (f"if x; then {SERVE}; elif y; then {SERVE} > a; else {SERVE} > b; fi", ONE),
    "two in each branch": (
        f"if x; then {SERVE} & {SERVE} & else {SERVE} & {SERVE} & fi",
        {"serving.workers": 2},
    ),
    "either case": (f'case "$1" in\n a)\n {SERVE}\n ;;\n b) nohup {SERVE} ;;\n *) {SERVE} ;;\nesac', ONE),
    "a second try": (f"{SERVE} || {SERVE}", ONE),
    "added flags": (f"A='--max-num-seqs 9'\nA+=' -tp 2'\n{SERVE} $A", TP2 | {"serving.max_running": 9}),
    "an empty variable": (f'TP=""\n{SERVE} -tp ${{TP:-2}}', TP2),
    "an assigned default": (f': "${{TP:=2}}"\n{SERVE} -tp $TP', TP2),
    "unset": (f"TP=4; unset TP; {SERVE} -tp ${{TP:-2}}", TP2),
    "eval": (f'CMD="{SERVE} -tp 2"\neval "$CMD"', TP2),
    "ssh": (f'for h in a b c d; do ssh $h "{SERVE} -tp 2" & done', TP2 | FOUR),
    "colours": (f"\x1b[32mvllm\x1b[0m serve {QWEN} -tp 2", TP2),
    "a family's folder": (
        "vllm serve /models/deepseek-r1/r1-llama-70b --served-model-name llama-3.1-70b",
        {"model": "llama-3.1-70b"},
    ),
    "LMCache's own connector": (
        f"LMCACHE_MAX_LOCAL_CPU_SIZE=500 {SERVE} {LMCACHE.replace('V1', 'V1Dynamic')}",
        {"host.size_per_rank": 500 * 2**30},
    ),
    "LMCache's server as a module": (
        f"python -m lmcache.v1.multiprocess.server --l1-size-gb 500 & {SERVE} "
        f"{LMCACHE.replace('ConnectorV1', 'MPConnector')}",
        {"host.size_per_rank": 500 * 2**30},
    ),
    "a wait": (f"{SERVE} -tp 2 &\nfor i in $(seq 1 3600); do curl -s x && break; done", TP2),
    "a function": (f'up() {{\n {SERVE} -tp $1 --port "$2" &\n}}\nup 2 1; up 2 2\nup 2 3; up 2 4', TP2 | FOUR),
    "its arguments": (f'function up\n{{\n {SERVE} "$@"\n}}\nup -tp 2', TP2),
    "an array": (
        f'A=(\n  -tp 2  # GPUs\n)\nA+=(--max-num-seqs 9)\n{SERVE} "${{A[@]}}"',
        TP2 | {"serving.max_running": 9},
    ),
    "a default": (f'if [ -z "$TP" ]; then TP=2; fi\n{SERVE} -tp $TP', TP2),
    "a case": (f'up() {{ {SERVE} -tp 2; }}\ncase "$1" in\n start) up ;;\n *) exit ;;\nesac', TP2),
    "a subshell": (f"(cd /x && {SERVE} -tp 2) &", TP2),
    "a here-document": (
        f"TP=2\ncat > /tmp/c.yaml <<EOF\n# it's\ntensor-parallel-size: $TP\nEOF\n{SERVE} --config /tmp/c.yaml",
        TP2,
    ),
    "tee": (f"cat <<'E' | sudo tee c.yaml\ntensor-parallel-size: 2\nE\n{SERVE} --config c.yaml", TP2),
    "printf": (
        f"printf '%s\\n' 'port: 1' > c.yml; echo 'tensor-parallel-size: 2' >> c.yml; {SERVE} --config c.yml",
        TP2,
    ),
    "a container's name": (
        f"docker run -d --name vllm-openai -p 1:1 {IMAGE} {QWEN} -tp 2",
        TP2 | {"engine_version": "0.27"},
    ),
    "its id": (f"ID=$(sudo docker run -d --gpus '\"device=0,1\"' $MORE {IMAGE} --model {QWEN} -tp 2)", TP2),
    "an entry point": (f"podman run --entrypoint=vllm own/image:1.2.3 serve {QWEN} -tp 2", TP2),
    "a vendor's image": (
        f"docker run registry.example:5000/rhaiis/vllm-cuda-rhel9:3.2.1 --model {QWEN} -tp 2",
        TP2,
    ),
    "smg": (
        f"smg server --model-path {QWEN} --dp-size 4 --router-policy round_robin",
        FOUR | {"router.policy": "round-robin"},
    ),
    "a router's list": (
        f"python -m sglang.launch_server --model {QWEN} &\n"
        "sglang-router launch --worker-urls http://a:1 http://b:1 http://c:1 http://d:1",
        FOUR | {"router.policy": "cache-aware"},
    ),
    "the production stack": (
        f"{SERVE} --port 1 & {SERVE} --port 2 & vllm-router --routing-logic session",
        {"router.policy": "consistent-hash"},
    ),
    "no router": (f"{SERVE} --port 1 & {SERVE} --port 2", {"router.policy": "round-robin"}),
    "a proxy": (
        f"for p in 1 2 3; do {SERVE} --port $p {NIXL} & done\npython proxy.py --prefiller-ports 1 2 --decoder-port 3",
        {"prefill.workers": 2, "decode.tp": 1},
    ),
}


@pytest.mark.parametrize(("text", "wanted"), SCRIPTS.values(), ids=SCRIPTS)
def test_a_script(read, text, wanted):
    assert has(read(text), wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"for p in $PORTS; do {SERVE} --port $p & done", "unknown number of times"),
        (f"i=0; while [ $i -lt 4 ]; do {SERVE} --port 800$i & i=$((i+1)); done", "unknown number of times"),
        (f"if x; then TP=2; else TP=4; fi; {SERVE} -tp $TP", r"\$TP"),
        (f'A=(-tp 2); [ -n "$X" ] && A+=(-tp 4); {SERVE} "${{A[@]}}"', "may hold flags"),
        (f'A=-q; if x; then A+=" -tp 4"; fi; {SERVE} $A', "may hold flags"),
        (f'echo "{SERVE}"', "starts no server"),
        (f"for i in 1 2; do {SERVE}", "no `done`"),
        (f"f() {{ f; }}; f; {SERVE}", "nest beyond the limit"),
        (
            "for a in {1..200}; do " * 3 + "x; " + "done; " * 3 + SERVE,
            "limit",
        ),
        (f"LMCACHE_MAX_LOCAL_CPU_SIZE=1 {SERVE} & LMCACHE_MAX_LOCAL_CPU_SIZE=2 {SERVE}", "tier sizes"),
    ],
)
def test_what_a_script_leaves_open_is_refused(read, text, message):
    with pytest.raises(kvsim.InputError, match=message):
        read(text)


def test_a_lost_file_of_variables_is_warned_of(read):
    assert is_warned(read(f"docker run --env-file lost.env {IMAGE} {QWEN}"), "lost.env is not here")


def test_a_script_takes_the_files_beside_it(read):
    beside = {
        "vars.sh": "TP=2",
        "tier.env": "LMCACHE_MAX_LOCAL_CPU_SIZE='7' # GiB",
        "own.yaml": "max-num-seqs: 9",
    }
    text = f"""source ./vars.sh
    docker run --env-file tier.env -v $PWD/own.yaml:/etc/c.yaml:ro {IMAGE} \\
        {QWEN} -tp $TP --config /etc/c.yaml {LMCACHE}"""
    assert has(read(text, beside=beside), TP2 | {"serving.max_running": 9, "host.size_per_rank": 7 * 2**30})


@pytest.mark.parametrize(
    "image", ["nvcr.io/nvidia/ai-dynamo/vllm-runtime:0.8.1", "lmcache/vllm-openai:v0.3.5"]
)
def test_the_tag_of_a_repackaged_image_is_not_the_engines_release(image):
    assert "engine_version" in command(f"docker run {image} {SERVE}")["estimated"]


def test_a_dockerfile(read):
    text = f"""
    ARG TAG=v0.27.0
    FROM vllm/vllm-openai:${{TAG}}
    RUN pip install x
    ENV TP=2
    ENTRYPOINT vllm serve {QWEN} \\
        # two GPUs
        -tp $TP
    """
    assert has(read(text, "Dockerfile"), TP2 | {"engine_version": "0.27"})
    assert has(read(f'FROM {IMAGE}\nCMD ["--model", "{QWEN}", "-tp", "2"]', "Dockerfile.gpu"), TP2)


COMPOSE = f"""
services:
  chat:
    image: vllm/vllm-openai:${{TAG:-v0.27.0}}
    command: ["--model", "${{MODEL}}", "--tensor-parallel-size ${{TP:-8}}"]
    deploy: {{replicas: "${{COPIES:-3}}"}}
    healthcheck: {{test: [CMD, pgrep, vllm serve]}}
  twin:
    extends: chat
    deploy: {{replicas: 1}}
  big:
    profiles: [large]
    image: lmsysorg/sglang:v0.5.16
    entrypoint: /bin/sh -c
    environment: [TP=8]
    command: ["python3 -m sglang.launch_server --model-path {QWEN} --tp $$TP"]
"""


def test_a_compose_file_with_its_variables_and_profiles(read):
    beside = {".env": f'MODEL="{QWEN}"\nTP=2\n'}
    assert has(read(COMPOSE, "compose.yaml", beside), TP2 | FOUR | {"engine_version": "0.27"})
    assert has(read(COMPOSE, "compose.yaml", beside, ":large"), {"engine": "sglang", "serving.tp": 8})
    assert has(read(COMPOSE, "compose.yaml", beside, ":chat"), {"serving.workers": 3})
    with pytest.raises(kvsim.InputError, match=r"no server is named other.*:chat or :twin or :big"):
        read(COMPOSE, "compose.yaml", beside, ":other")


def test_a_compose_service_runs_a_mounted_script(read):
    text = (
        f"services: {{llm: {{image: '{IMAGE}', volumes: ['./up.sh:/go.sh'], entrypoint: [bash, /go.sh, 2]}}}}"
    )
    assert has(read(text, "compose.yml", {"up.sh": f"exec {SERVE} -tp $1"}), TP2 | {"engine_version": "0.27"})


def workload(container, kind="Deployment", name="llm", replicas=4, labels="{}", pod=""):
    return f"""---
apiVersion: apps/v1
kind: {kind}
metadata: {{name: {name}}}
spec:
  replicas: {replicas}
  template:
    metadata: {{labels: {labels}}}
    spec:
      {pod}
      containers: [{{image: "{IMAGE}", {container}}}]
"""


CONFIG_MAP = """---
apiVersion: v1
kind: ConfigMap
metadata: {name: own}
data: {TP: "2", tier.yaml: "max_local_cpu_size: 7"}
"""
CONNECTOR = """--kv-transfer-config, '{{"kv_connector":"{}","kv_role":"kv_both"}}'"""
MANIFESTS = {
    "a ConfigMap": (
        CONFIG_MAP
        + workload(
            f"""args: [{QWEN}, -tp, $(TP), {CONNECTOR.format("LMCacheConnectorV1")}],
            envFrom: [{{configMapRef: {{name: own}}}}], env: [{{name: LMCACHE_CONFIG_FILE, value: /c/tier.yaml}}],
            volumeMounts: [{{name: c, mountPath: /c}}]""",
            pod="volumes: [{name: c, configMap: {name: own}}]",
        ),
        TP2 | FOUR | {"host.size_per_rank": 7 * 2**30, "router.policy": "random"},
    ),
    "one of its keys": (
        CONFIG_MAP
        + workload(
            f"""command: [sh, -c, "{SERVE} -tp $N"],
            env: [{{name: N, valueFrom: {{configMapKeyRef: {{name: own, key: TP}}}}}}]"""
        ),
        TP2,
    ),
    "nodes": (
        workload(f"args: [{QWEN}, -tp, 16, --nnodes, 2, --node-rank, $(POD_INDEX)]", "StatefulSet"),
        {"serving.workers": 2},
    ),
    "labelled roles": (
        "".join(
            workload(
                f"args: [{QWEN}, {CONNECTOR.format('NixlConnector')}]",
                name=role,
                replicas=count,
                labels=f"{{llm-d.ai/role: {role}}}",
            )
            for role, count in (("prefill", 3), ("decode", 2))
        ),
        {"prefill.workers": 3, "decode.workers": 2},
    ),
    "a dump": (
        workload(f"args: [{QWEN}]")
        + workload(
            f"args: [{QWEN}]", "ReplicaSet", "llm-1, ownerReferences: [{kind: Deployment, name: llm}]"
        ),
        FOUR,
    ),
    "a LeaderWorkerSet": (
        f"""
        apiVersion: leaderworkerset.x-k8s.io/v1
        kind: LeaderWorkerSet
        spec:
          replicas: 4
          leaderWorkerTemplate:
            size: 2
            workerTemplate:
              spec:
                containers:
                  - command: [bash, -c]
                    args: ["{SERVE} -tp $((LWS_GROUP_SIZE * 8)) --nnodes 2 --node-rank $(LWS_WORKER_INDEX)"]
        """,
        FOUR | {"serving.tp": 16},
    ),
    "Dynamo": (
        f"""
        apiVersion: nvidia.com/v1alpha1
        kind: DynamoGraphDeployment
        spec:
          services:
            Frontend:
              componentType: frontend
              extraPodSpec: {{mainContainer: {{env: [{{name: DYN_ROUTER_MODE, value: random}}]}}}}
            Prefill:
              replicas: 3
              extraPodSpec:
                mainContainer:
                  args: ["python3 -m dynamo.vllm --model {QWEN} --is-prefill-worker 2>&1 | tee log"]
            Decode:
              replicas: 2
              extraPodSpec:
                mainContainer:
                  command: [/bin/sh, -c]
                  args: [python3, -m, dynamo.vllm, --model, {QWEN}, -tp, "2"]
        """,
        {"prefill.workers": 3, "decode.workers": 2, "decode.tp": 2, "router.policy": "random"},
    ),
}


@pytest.mark.parametrize(("text", "wanted"), MANIFESTS.values(), ids=MANIFESTS)
def test_a_manifest(read, text, wanted):
    assert has(read(text, "deploy.yaml"), wanted)


def test_a_folder_of_manifests_with_an_autoscaler_and_a_gpu(tmp_path):
    pod = "nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}"
    (tmp_path / "llm.yaml").write_text(workload(f"args: [{QWEN}, -tp, 2]", replicas="null", pod=pod))
    scaler = (
        "apiVersion: v2\nkind: HorizontalPodAutoscaler\nspec: {minReplicas: 4, scaleTargetRef: {name: llm}}"
    )
    (tmp_path / "scaler.yaml").write_text(scaler)
    scenario = command(tmp_path, gpu=None)
    assert has(scenario, FOUR | {"gpu": "h100"}) and is_warned(scenario, "autoscaling is not modelled")
