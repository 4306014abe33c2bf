"""The serving engines: their releases, defaults, memory arithmetic, checks and flags.

base.py states what an engine provides, and each has a folder. Code outside this package asks a profile, and never
compares an engine's name.
"""

from kvsim.engines.base import EngineProfile
from kvsim.engines.sglang.profile import Sglang
from kvsim.engines.trtllm.profile import TrtLlm
from kvsim.engines.vllm.profile import Vllm

ENGINES: dict[str, EngineProfile] = {each.name: each for each in (Vllm(), Sglang(), TrtLlm())}
