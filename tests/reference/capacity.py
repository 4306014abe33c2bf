"""What a request may yet need, and what two prompts have in common."""

from tests.reference.attention import ceil_div
from tests.reference.pool import present


def common_tokens(one, other):
    shortest = min(one.prompt, other.prompt)
    return next((at for at in range(shortest) if one.prefix(at + 1) != other.prefix(at + 1)), shortest)


def blocks_to_completion(cache, request, hit, start):
    """Beyond those that it holds, or that `hit` gives it to go on from `start`."""
    output = max(request.output, cache.options.reserved_output_tokens)
    tokens = min(request.prompt + output, cache.max_context) + 2 * cache.drafts
    blocks = 0
    for table in request.tables:
        group = table.group
        blocks += table.ends_inside(hit) or table.borrowed is not None
        if group.kind == "state":
            held = len(present(table.blocks))
            blocks += max(0, 2 + table.spares - held)
            continue
        first = table.passed if table.blocks else table.first_needed(start)
        held = len((table.blocks or hit.blocks[table.number])[first:])
        most = table.most_blocks(tokens - first * table.span)
        if group.kind == "window" and request.decoding:
            most = min(most, ceil_div(group.window_tokens + 2 * cache.drafts, table.span) + 1)
        blocks += max(0, most - held)
    return blocks
