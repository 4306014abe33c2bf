"""One rank's GPU cache: the joint lookup over its groups, and allocation in all of them at once."""

from collections import namedtuple
from math import gcd, lcm

from tests.reference.attention import FullTable, WindowTable, ceil_div, floor_to
from tests.reference.exclusive import ExclusivePool
from tests.reference.pool import Pool, present
from tests.reference.state import StateTable

TABLES = {"full": FullTable, "window": WindowTable, "state": StateTable}

Hit = namedtuple("Hit", "tokens blocks fork")  # `blocks` has a list for each group


class Cache:
    governor = None  # of all the rank's caches, if any has a policy

    def __init__(self, deployment, role):
        self.role, self.options = role, role.engine
        self.max_context, self.drafts = deployment.max_context_tokens, deployment.draft_tokens
        self.groups = [group for group in role.groups for _ in range(group.copies)]
        self.pool = Pool(self.options.pool_blocks)
        self.is_exclusive = role.host is not None and role.host.policy == "write_back"
        if self.is_exclusive:
            self.pool = ExclusivePool(self.options.pool_blocks, role.host.blocks, self.groups)
        self.whole = lcm(*(group.span_tokens for group in self.groups))  # a boundary in every group
        self.unit = self.options.match_unit or gcd(*(g.span_tokens for g in self.groups if g.cached))
        self.alignment = self.options.match_unit or self.whole
        self.state_span = next((group.span_tokens for group in self.groups if group.kind == "state"), 0)
        self.miss = Hit(0, [[] for _ in self.groups], 0)
        self.tier = None  # the scheduler's
        self.lineages = [{} for _ in self.groups]
        # Of the step being scheduled:
        self.unwritten_states = set()  # keys, which nobody can resume from yet
        self.new_states = []  # (table, block)
        self.copied = []  # (group, block) that a copy reads or writes, pinned meanwhile

    def open(self, request):
        request.tables = [TABLES[group.kind](self, n, request) for n, group in enumerate(self.groups)]

    def alignment_in(self, pool):
        if not isinstance(pool, Pool):
            return pool.chunk if pool.chunk > self.whole else self.alignment
        lazy_tier = pool is not self.pool and self.role.host.policy == "lazy"
        return self.whole if lazy_tier else self.alignment

    def reusable(self, tokens):
        """How much of a prompt a checkpoint aims to cover."""
        return tokens - max(1, self.options.lookahead_tokens) * self.options.keeps_aligned_end

    def prompt_tail(self, request):
        """The one position that gets a key even if it is inside a block."""
        return floor_to(self.reusable(request.prompt), self.unit)

    @property
    def backs_off(self):
        """Whether checkpoints lie where a hit ends once drafting has taken its last block or unit."""
        return self.options.drop_last_block and self.options.checkpoints_before_drop

    def state_position(self, tokens, unit):
        return max(0, floor_to(self.reusable(tokens), unit) - unit * self.backs_off)

    def mid_chunk_position(self, start, end):
        if not self.options.mid_chunk_checkpoint:
            return 0
        position = self.state_position(end, self.alignment)
        two_blocks = ceil_div(end, self.state_span) - start // self.state_span >= 2
        return position if two_blocks and start % self.unit == 0 and position >= start + self.unit else 0

    def lookup(self, request, pool, base, limit):
        """The furthest position up to `limit` at which every group can resume, looking from `base` on."""
        full, *others = request.tables
        matched, blocks = full.match(pool, base, limit)
        for end in range(matched, base, -self.alignment_in(pool)):
            found = [blocks[: ceil_div(end - base, full.span)]]
            for table in others:
                found.append(table.resume_at(pool, base, end, limit) if table.group.cached else [])
            if None not in found:
                return Hit(end - base, found, matched if end < matched else 0)
        return self.miss._replace(fork=matched)

    def attention_hit(self, request):
        """The attention hit with each other group's own best, or None if one of those lies beyond it."""
        full, *others = request.tables
        limit = request.length - 1
        matched, blocks = full.match(self.pool, 0, limit)
        found = [blocks[: ceil_div(matched, full.span)]]
        for table in others:
            ends = range(floor_to(limit, self.alignment), 0, -self.alignment)
            end = next((end for end in ends if table.resume_at(self.pool, 0, end, limit)), 0)
            if end > matched:
                return None
            found.append(table.resume_at(self.pool, 0, end, limit) if end else [])
        return Hit(matched, found, 0)

    def cut(self, hit, tokens):
        blocks = [b[: tokens // group.span_tokens] for b, group in zip(hit.blocks, self.groups, strict=True)]
        return Hit(tokens, blocks, hit.fork)

    def still_needs(self, request, hit, start, extra_slots=0):
        """Blocks that the rest of the prompt will take, as far as admission reckons with them."""
        end = request.length
        return sum(table.shortfall(hit, start, end, end + extra_slots, True) for table in request.tables)

    def allocate(self, request, hit, start, tokens, reserved=0):
        """Adopt `hit`, and make room for a load up to `start` and for `tokens` more. False if it is short."""
        tables, end = request.tables, start + tokens
        loads = start > request.computed + hit.tokens
        parks = loads and not self.options.store_copies_in_step
        slots = min(end + self.drafts * (not parks), self.max_context)
        self.release_passed(request, start - request.in_flight)
        if (
            sum(table.shortfall(hit, start, end, slots, False) for table in tables)
            > self.pool.free - reserved
        ):
            return False
        if start > request.computed:
            for table in tables:
                table.adopt(hit, start)
        self.pool.maker = request
        if self.governor and not request.is_admitted:
            self.governor.admit(request, hit.tokens, start - hit.tokens)
        request.is_admitted = True
        if loads:
            for table in tables:
                table.extend(start)
            request.load_bytes = sum(
                table.group.block_bytes * len(present(table.blocks[held : ceil_div(start, table.span)]))
                for table, held in zip(tables, map(len, hit.blocks), strict=True)
                if table.group.cached or request.prefill_phase
            )
        for table in tables:
            table.grow(start, end, slots)
        if not parks:
            self.give_keys(request, min(end, request.length))
        return True

    def keyable(self, tokens, pool):
        return tokens if self.alignment_in(pool) < self.whole else floor_to(tokens, self.whole)

    def give_keys(self, request, tokens):
        self.pool.maker, aligned = request, self.keyable(tokens, self.pool)
        old_keys = self.keys_of(request)
        for table in request.tables:
            if table.group.cached and self.role.prefix_caching:
                drafter_reads_on = self.options.drop_last_block and aligned > 0
                table.give_keys(min(tokens, aligned + table.span * drafter_reads_on))
        self.tier.cached(request, aligned, self.keys_of(request, old_keys))

    def keys_of(self, request, apart_from=()):
        """Those of a request's blocks, in order, if a store needs to hear of them."""
        tables = request.tables if self.role.uses_store else ()
        keys = (key for table in tables for block in present(table.blocks) for key in block.keys)
        return dict.fromkeys(key for key in keys if key not in apart_from)

    def release_passed(self, request, computed):
        for table in request.tables:
            table.release_passed(computed)

    def release_copied(self):
        self.pool.release(block for _, block in sorted(self.copied, key=lambda pair: pair[0]))
        self.copied = []

    def release(self, request, finished):
        self.pool.maker, request.is_admitted = request, False
        if self.governor and not finished:
            self.governor.preempt(request)
        self.pool.release(request.kept_for_host)
        request.kept_for_host = []
        old_keys = self.keys_of(request)
        for table in request.tables:
            table.release_all(finished)
        if new_keys := self.keys_of(request, old_keys):
            self.tier.cached(request, 0, new_keys)
        self.open(request)
