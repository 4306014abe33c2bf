"""What an engine loads beside the language model's layers: encoders of images and sound, and rotary tables."""

from kvsim.catalog.hugging_face.config import Config
from kvsim.util.fields import located
from kvsim.util.units import parse_number

_ENCODERS = ("vision_config", "audio_config")
_GATED_ENCODERS = ("pixtral", "gemma4")


def encoder_parameters(config: Config) -> int:
    return sum(_encoder(config, key) for key in _ENCODERS if config.get(key))


def _encoder(config: Config, key: str) -> int:
    """Its layers and its projector. A shape that is left out is that of CLIP's and SigLIP's base models."""
    encoder = config.part(key)
    with located(key):
        hidden = encoder.number("vt_hidden_size", "embed_dim", "hidden_size", "d_model", default=768)
        depth = encoder.number(
            "vt_num_hidden_layers", "depth", "encoder_layers", "num_hidden_layers", default=12
        )
        width = encoder.number(
            "vt_intermediate_size", "intermediate_size", "encoder_ffn_dim", default=4 * hidden
        )
        heads_width = encoder.number("qkv_hidden_size", default=hidden)
        merge = encoder.number("spatial_merge_size", default=2 if encoder.get("merge_kernel_size") else 0)
        projectors = 1 + len(encoder.items("deepstack_visual_indexes"))
    merged = hidden * (merge or config.number("spatial_merge_size", default=1)) ** 2
    matrices = 3 if encoder.get("hidden_act") == "silu" or encoder.is_type(*_GATED_ENCODERS) else 2
    layer = hidden * (4 * heads_width + matrices * width)
    return depth * layer + projectors * merged * (merged + config.number("hidden_size"))


def rotary_values(config: Config, context_tokens: int, head_dim: int) -> int:
    """A row for each position. Linear scaling multiplies the positions, and window layers may have their own."""
    key = "rope_scaling" if "rope_scaling" in config.values else "rope_parameters"
    rope = config.part(key)
    has_two = "rope_local_base_freq" in config.values or "full_attention" in rope.values
    has_two |= config.is_type("gemma3")
    rope = rope.part("full_attention") if "full_attention" in rope.values else rope
    with located(key):
        is_linear = rope.get("rope_type", rope.get("type")) == "linear"
        stretch = parse_number(rope.get("factor", 1)) if is_linear else 1
        share = parse_number(rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)))
    width = config.number("qk_rope_head_dim", "rotary_dim", default=round(head_dim * min(share, 1)))
    return round(context_tokens * width * (min(stretch, 2**10) + has_two))
