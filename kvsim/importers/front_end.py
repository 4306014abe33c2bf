"""The front end that takes requests in and tokenises them."""

from kvsim.importers.launch import Launch
from kvsim.importers.translation import Translation
from kvsim.util.fields import fold, parse_boolean


def translate_front_end(launch: Launch, out: Translation) -> None:
    """Under P/D the prefill role's counts, since it reads the prompts."""
    server = next(iter(launch.servers.values()), None)
    if fold(launch.router or "").startswith("dynamo"):
        # It tokenises by itself, unless it is told to call the engine's Python code.
        if (
            launch.router_options.flags.take("dyn-chat-processor chat-processor", default="dynamo")
            == "dynamo"
        ):
            out.put("timing.front_end", "rust")
    elif server and launch.engine == "vllm" and server.variable("VLLM_USE_RUST_FRONTEND", parse_boolean):
        out.put("timing.front_end", "rust")
    elif server:
        out.copy(server.flags, "timing", {"front_end_processes": "api-server-count tokenizer-worker-num"})
