"""Record the cases of a folder on SGLang's whole scheduler, on a CPU. Only the forward pass and the clock are ours.

PYTHONPATH=UNZIPPED_WHEEL python -m experiments.real_engines.record_sglang CASES_DIR
"""

import importlib.abc
import importlib.machinery
import json
import multiprocessing
import os
import sys
import tempfile
from array import array
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from experiments.real_engines.recording import VOCABULARY, Recording, recordings

# Imported on the way to the scheduler, and never called without a GPU or an image.
_UNUSED = (
    *("torchvision", "sgl_kernel", "flashinfer", "compressed_tensors", "gguf", "IPython", "openai_harmony"),
    *("torchao", "vllm", "sglang.srt.multimodal.exact_gpu_image_preprocess"),
)
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


class _Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if any(f"{name}.".startswith(f"{unused}.") for unused in _UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> Any:
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module: Any) -> None:
        pass


class _Kernel:
    """Stands for a Triton kernel, which is launched as `kernel[grid](...)`."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: Any) -> Any:
        return self.function


def _take_slots(starts: Any, ends: Any, last: Any, free: Any, out: Any, _: int, page: int) -> None:
    slots, pages = [], iter(free.tolist())
    for start, end, slot in zip(starts.tolist(), ends.tolist(), last.tolist(), strict=True):
        for position in range(start, end):
            slot = slot + 1 if position % page else next(pages, 0) * page
            slots.append(slot)
    out.copy_(out.new_tensor(slots))


def _import_engine() -> str:
    os.environ.update(
        HF_HUB_OFFLINE="1",
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        SGLANG_RUST_BUILD_MODE="never",
        TORCHDYNAMO_DISABLE="1",
    )
    import transformers

    transformers.utils.is_torchvision_available()  # the answer is kept, so that the stub is not taken for it
    register = transformers.AutoConfig.register
    transformers.AutoConfig.register = lambda name, config, exist_ok=True: register(name, config, True)
    sys.meta_path.insert(0, _Stubs())
    import sglang

    models = Path(sglang.__file__).parent / "srt" / "models"
    others = {path.stem for path in models.glob("*.py")} - {"llama", "gpt_oss"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    import sglang.srt.managers.scheduler
    import sglang.srt.managers.tp_worker
    from sglang.srt.mem_cache.allocator import paged

    paged.alloc_extend_kernel = _Kernel(_take_slots)
    paged.alloc_decode_kernel = _Kernel(lambda ends, *rest: _take_slots(ends - 1, ends, *rest))
    return str(sglang.__version__)


def _model(case: Recording) -> dict[str, Any]:
    model = _TINY | {"vocab_size": VOCABULARY, "max_position_embeddings": 2**16, "torch_dtype": "bfloat16"}
    if not case.count("window_groups"):
        return model | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    return model | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "head_dim": 32,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": case.count("window") + 1,  # it counts the token itself
    }


def _scheduler(case: Recording, folder: Path) -> Any:
    from sglang.srt import runtime_context
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import PortArgs, ServerArgs

    (folder / "config.json").write_text(json.dumps(_model(case)))
    page, pages = case.count("block_size"), case.count("gpu_blocks")
    settings = {
        "page_size": page,
        "max_total_tokens": pages * page,
        "chunked_prefill_size": case.count("chunk"),
        "max_running_requests": case.count("max_num_seqs"),
        "schedule_policy": case.cells.get("queue") or "fcfs",
        "radix_eviction_policy": case.cells.get("eviction") or "lru",
    }
    if case.count("window_groups"):
        settings["swa_full_tokens_ratio"] = (case.count("gpu_window_blocks") + 0.01) / pages
    if case.count("prefill_interval"):
        settings["prefill_decode_interval"] = case.count("prefill_interval")
    arguments = ServerArgs(
        model_path=str(folder),
        device="cpu",
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="intel_amx" if case.count("window_groups") else "torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_overlap_schedule=True,
        mem_fraction_static=0.9,
        watchdog_timeout=1e9,
        disable_cuda_graph=True,
        **settings,
    )
    if hasattr(runtime_context, "SpawnRanks"):
        ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    ranks = (0, 0, 0, 0, 0, 0, None) if "gpu_id" in Scheduler.__init__.__code__.co_varnames else ()
    return Scheduler(arguments, PortArgs.init_new(arguments), *ranks)


def _send(scheduler: Any, request: Any) -> None:
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    sampling = SamplingParams(max_new_tokens=request.output, ignore_eos=True, temperature=0)
    sampling.normalize(None)
    unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
    scheduler.handle_generate_request(
        TokenizedGenerateReqInput(
            rid=str(request.number),
            input_ids=array("q", request.prompt),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            **dict.fromkeys(unused),
        )
    )


def _serve(case: Recording, scheduler: Any) -> None:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.utils import GenerationBatchResult

    def forward(batch: Any, **_: Any) -> Any:
        tokens = torch.tensor([case.requests[int(each.rid)].reply_token for each in batch.reqs])
        return GenerationBatchResult(logits_output=LogitsProcessorOutput(None), next_token_ids=tokens)

    scheduler.tp_worker.forward_batch_generation = forward
    scheduler.ipc_channels.send_to_detokenizer.send_output = lambda *_: None
    idle = 0
    while not case.is_done:
        for request in case.arrivals():
            _send(scheduler, request)
        plan = scheduler.get_next_batch_to_run(scheduler.running_batch, scheduler.last_batch)
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        scheduler.last_batch = batch
        if not batch:
            if scheduler.waiting_queue and (idle := idle + 1) < 64:
                continue
            scheduler.on_idle()
            case.idle()
            continue
        idle = 0
        members, is_prefill = list(batch.reqs), batch.forward_mode.is_extend()
        case.now_ms += (
            case.step_ms(batch.extend_num_tokens, 0) if is_prefill else case.step_ms(0, len(members))
        )
        for at, member in enumerate(members if is_prefill else ()):
            request = case.requests[int(member.rid)]
            request.hits = request.hits or (batch.prefix_lens[at], 0)
        scheduler.process_batch_result(batch, scheduler.run_batch(batch))
        for member in members:
            request = case.requests[int(member.rid)]
            if member.output_ids and request.first_token_ms is None:
                request.first_token_ms = case.now_ms
            if member.finished():
                assert len(member.output_ids) == request.output, member.finished_reason.to_json()
                request.finish_ms, request.preemptions = case.now_ms, member.retraction_count


def _record(case: Recording) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _serve(case, _scheduler(case, Path(folder)))
    case.write()
    print(case.path)


def main(folder: Path) -> int:
    """A process can hold one scheduler, so each case has its own."""
    status = 0
    for case in recordings(folder, "sglang", _import_engine()):
        if not case.path.exists():
            process = multiprocessing.get_context("fork").Process(target=_record, args=(case,))
            process.start()
            process.join()
            status |= bool(process.exitcode)
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
