"""A request's block table in a full-attention group, and in a sliding-window group."""

import math

from tests.reference.pool import Key, present


def ceil_div(a, b):
    return -(-a // b)


def floor_to(tokens, unit):
    return tokens // unit * unit


def idle(blocks):
    return sum(block.ref_count == 0 for block in present(blocks))


class Table:
    """`blocks[i]` holds the tokens from `i * span`, or is None."""

    def __init__(self, cache, number, request):
        self.cache, self.number, self.request = cache, number, request
        self.pool, self.options, self.group = cache.pool, cache.options, cache.groups[number]
        self.span = self.group.span_tokens
        self.blocks = []
        self.num_cached = 0  # blocks that have had their chance to be cached
        self.passed = 0  # blocks before this one are released
        self.borrowed = None  # the index of a part-filled block that must be copied before it is written

    def key(self, end):
        """None until all the tokens that it covers are known."""
        covered = end + self.options.lookahead_tokens
        return Key(self.number, end, self.request.prefix(covered)) if covered <= self.request.length else None

    def first_needed(self, computed):
        """The first block that the next token reads."""
        return 0

    def keeps(self, index):
        return True

    def most_blocks(self, tokens):
        return ceil_div(tokens, self.span)

    def shortfall(self, hit, start, end, slots, whole):
        """Free blocks needed to adopt `hit` and compute from `start` to `end`, with room for `slots`."""
        blocks = hit.blocks[self.number]
        first = self.first_needed(start)
        wanted = self.most_blocks(slots) if whole else ceil_div(slots, self.span)
        fresh = max(0, wanted - max(first, len(self.blocks) + len(blocks)))
        return fresh + idle(blocks[first:]) + self.ends_inside(hit)

    def ends_inside(self, hit):
        return bool(hit.blocks[self.number]) and hit.tokens % self.span != 0

    def adopt(self, hit, start):
        first = self.passed = self.first_needed(start)
        self.blocks = [None] * first + hit.blocks[self.number][first:]
        self.pool.pin(self.blocks)
        self.num_cached = len(self.blocks)
        if self.ends_inside(hit):
            self.borrowed = self.num_cached = hit.tokens // self.span

    def extend(self, tokens):
        self.blocks += self.pool.take(max(0, ceil_div(tokens, self.span) - len(self.blocks)))

    def grow(self, start, end, slots):
        if self.borrowed is not None:
            self.copy_borrowed()
        self.extend(slots)

    def copy_borrowed(self):
        self.cache.copied.append((self.number, self.blocks[self.borrowed]))
        (self.blocks[self.borrowed],) = self.pool.take(1)
        self.borrowed = None

    def release_passed(self, computed):
        first = min(self.first_needed(computed), len(self.blocks))
        for_release = self.blocks[self.passed : first]
        self.blocks[self.passed : first] = [None] * len(for_release)
        self.pool.release(reversed(for_release))
        self.passed = max(self.passed, first)

    def give_keys(self, tokens):
        """Key the full blocks up to `tokens` that the retention rule keeps, and return them."""
        known = min(tokens, self.request.length - self.options.lookahead_tokens)
        indices = range(self.num_cached, known // self.span)
        self.num_cached = max(self.num_cached, indices.stop)
        kept = [index for index in indices if self.blocks[index] and self.keeps(index)]
        for index in kept:
            self.pool.erase_keys(self.blocks[index])
            self.pool.add_key(self.blocks[index], self.key((index + 1) * self.span))
        return [self.blocks[index] for index in kept]

    def key_inside(self, block, end):
        if block.keys and block.keys[0].end < end and self.key(end) not in block.keys:
            self.pool.erase_keys(block)
        self.pool.add_key(block, self.key(end))

    def release_all(self, finished):
        self.pool.release(reversed(self.blocks))

    def resume_points(self):
        """Where a later request is likely to resume: retention keeps a window or a state at each."""
        request = self.request
        ends = [request.prompt - max(1, self.options.lookahead_tokens)]
        ends += [request.prompt] * self.options.keeps_aligned_end
        if self.cache.backs_off:
            whole = self.cache.whole
            ends = [floor_to(end, whole) - whole for end in (request.prompt - 1, request.prompt)]
        ends += [request.fork] * bool(request.fork)
        return [floor_to(end, self.cache.alignment) for end in ends]


class FullTable(Table):
    def match(self, pool, base, limit):
        """The end of the longest run of blocks in `pool` from `base`, and those blocks."""
        blocks, end, unit = [], base, self.cache.alignment_in(pool)
        while end + self.span <= limit and (block := pool.find(self.key(end + self.span))):
            blocks.append(block)
            end += self.span
        for inside in range(floor_to(min(limit, end + self.span - 1), unit), end, -unit):
            if unit < self.span and (block := pool.find(self.key(inside))):
                blocks.append(block)
                end = inside
                break
        if self.options.drop_last_block:
            end = max(base, end - min(unit, self.span))
        return floor_to(end, unit), blocks

    def give_keys(self, tokens):
        super().give_keys(tokens)
        tail = self.cache.prompt_tail(self.request)
        if tail % self.span and tail <= tokens:
            self.key_inside(self.blocks[tail // self.span], tail)


class WindowTable(Table):
    @property
    def reach(self):
        """The blocks before a position that resuming there needs."""
        return ceil_div(self.group.window_tokens - 1, self.span)

    def first_needed(self, computed):
        if self.group.chunked:
            return floor_to(computed, self.group.window_tokens) // self.span
        return max(0, computed - self.group.window_tokens + 1) // self.span

    def most_blocks(self, tokens):
        in_flight = self.cache.role.chunk_tokens * (1 + self.options.async_scheduling)
        slides = not self.group.chunked
        held = min(self.group.window_tokens - slides + in_flight, self.cache.max_context)
        return min(ceil_div(tokens, self.span), ceil_div(held, self.span) + slides)

    def resume_at(self, pool, base, end, limit):
        """The table from `base` to `end`, if `pool` has the window there. A drafter needs one block more."""
        last = end // self.span + self.options.drop_last_block
        first = max(
            base // self.span, self.first_needed(end) if self.group.chunked else end // self.span - self.reach
        )
        blocks = []
        for index in range(first, last):
            if (index + 1) * self.span > limit or not (block := pool.find(self.key((index + 1) * self.span))):
                return None
            blocks.append(block)
        return [None] * (first - base // self.span) + blocks[: end // self.span - first]

    def keeps(self, index):
        return self.kept_for(index) is not None

    def kept_for(self, index):
        """The first position for whose window retention keeps a block: infinity if it keeps all, None if not this."""
        interval = self.options.retention_interval
        ends = [] if interval is None else self.resume_points()
        extra = self.options.drop_last_block
        if interval != 0:
            period = interval or self.cache.alignment
            if self.reach + extra >= period // self.span:
                return math.inf
            ends.append(ceil_div((max(index - extra, 0) + 1) * self.span, period) * period)
        return min((end for end in ends if -self.reach <= index - end // self.span < extra), default=None)
