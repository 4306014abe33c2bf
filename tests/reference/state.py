"""A request's block table in a recurrent-state group. A block holds the state where a step ended in it."""

from tests.reference.attention import Table, ceil_div, idle

FALLBACK = object()  # in a lineage: one later turn has resumed from this state


class StateTable(Table):
    def __init__(self, cache, number, request):
        super().__init__(cache, number, request)
        self.spares = cache.drafts  # a state for each draft token, after the current one
        self.started = False
        self.checkpoint = None  # (index, position) of the state that this step leaves inside its chunk
        self.unaligned = set()  # full blocks whose state is not the one at their end
        self.resumed_from = self.deepest = None  # keys

    def first_needed(self, computed):
        return max(0, computed - 1) // self.span

    def resume_at(self, pool, base, end, limit):
        block = pool.find(self.key(end))
        return block and [None] * ((end - base - 1) // self.span) + [block]

    def keeps(self, index):
        points = (end // self.span - 1 for end in self.resume_points())
        return index not in self.unaligned and (self.periodic((index + 1) * self.span) or index in points)

    def periodic(self, end):
        interval = self.options.retention_interval
        return end % self.span == 0 and (interval is None or (interval > 0 and end % interval == 0))

    def checkpoint_in(self, start, end):
        """Where the kernel leaves a state inside this chunk, or 0."""
        last_chunk = end >= self.request.prefill_end
        wanted = last_chunk or self.options.retention_interval != 0
        return self.cache.mid_chunk_position(start, end) if wanted else 0

    def shortfall(self, hit, start, end, slots, whole):
        blocks = hit.blocks[self.number]
        if blocks and blocks[-1] and blocks[-1].keys[0] in self.cache.unwritten_states:
            return self.pool.size + 1
        copy = self.ends_inside(hit) or self.borrowed is not None
        fresh = max(0, ceil_div(end, self.span) + self.spares - len(blocks) - len(self.blocks)) + copy
        most = 1 + copy + bool(self.checkpoint_in(start, end)) + self.spares * (not self.started)
        if fresh and not self.options.checkpoints_before_drop:  # the releases up to 0.29
            fresh = most
        return min(fresh, most) + idle(blocks)

    def adopt(self, hit, start):
        super().adopt(hit, start)
        blocks = hit.blocks[self.number]
        self.resumed_from = blocks[-1].keys[0] if blocks and blocks[-1] else None

    def grow(self, start, end, slots):
        current = ceil_div(end, self.span) - 1
        position = self.checkpoint_in(start, end) if start + 1 < self.request.prefill_end else 0
        self.checkpoint = (current - 1, position) if position else None
        if start + 1 < self.request.prefill_end and start % self.span and start // self.span < current:
            self.unaligned.add(start // self.span)
        if position == current * self.span:
            self.unaligned.discard(current - 1)
        elif position:
            self.unaligned.add(current - 1)

        if self.borrowed is not None and self.started:
            self.move_key_to_copy()
        elif self.borrowed is not None:
            self.copy_borrowed()
        used = len(self.blocks) - self.spares * self.started
        self.blocks[used:used] = [None] * (current - bool(position) - used)
        self.extend((current + 1 + self.spares) * self.span)
        self.started |= bool(self.options.keeps_aligned_end or self.spares or end > start)

    def move_key_to_copy(self):
        """The request goes on writing its own block, so the cached mid-block state moves to a new one."""
        (copy,) = self.pool.take(1)
        for key in self.pool.erase_keys(self.blocks[self.borrowed]):
            self.pool.add_key(copy, key)
        if governor := self.pool.governor:
            governor.histories[copy] = governor.histories[self.blocks[self.borrowed]]
            governor.taken(self.blocks[self.borrowed])
        if self.cache.role.host and not self.options.host_stores_last_step:
            self.request.kept_for_host.append(copy)
        else:
            self.cache.copied.append((self.number, copy))
        self.cache.new_states.append((self, copy))
        self.cache.unwritten_states.update(copy.keys[:1])
        self.borrowed = None

    def give_keys(self, tokens):
        full = super().give_keys(tokens)
        tail = self.cache.state_position(self.request.prompt, self.cache.unit)
        if self.checkpoint:
            self.key_checkpoint()
        elif tail == tokens and tail % self.span:
            self.key_tail(tail)
        for block in full:
            if block.keys:
                self.note(block)
                self.cache.new_states.append((self, block))

    def key_tail(self, tail):
        block = self.blocks[tail // self.span]
        if block and self.key(tail) not in block.keys:
            self.key_inside(block, tail)
            self.note(block)
            self.borrowed = self.num_cached = tail // self.span

    def key_checkpoint(self):
        index, position = self.checkpoint
        block, request = self.blocks[index], self.request
        prompt_end = self.cache.state_position(request.prompt, self.cache.alignment)
        if position not in (prompt_end, request.fork) and not self.periodic(position):
            self.pool.erase_keys(block)
        elif not block.keys or block.keys[0].end != position:
            self.pool.erase_keys(block)
            self.pool.add_key(block, self.key(position))
            self.note(block)
            if index < self.num_cached and index in self.unaligned:
                self.cache.new_states.append((self, block))

    def note(self, block):
        key = block.keys[0]
        self.cache.unwritten_states.add(key)
        if self.deepest is None or key.end > self.deepest.end:
            self.deepest = key

    def decode_state(self, computed):
        """The index of the state at the last block boundary past the prompt, where that one is held."""
        index = computed // self.span - 1
        held = self.options.keeps_aligned_end and self.options.retention_interval is not None
        past_prompt = index >= self.request.prompt // self.span
        return index if held and past_prompt and index not in self.unaligned else None

    def release_passed(self, computed):
        index = self.decode_state(computed)
        super().release_passed(computed if index is None else index * self.span + 1)

    def release_all(self, finished):
        index = self.decode_state(self.request.computed)
        block = None if index is None else self.blocks[index]
        if block and not block.keys and (key := self.key((index + 1) * self.span)):
            self.pool.add_key(block, key)
            self.note(block)
        if finished and self.options.retires_old_states:
            self.retire_grandparent()
        super().release_all(finished)

    def retire_grandparent(self):
        """A conversation needs its last two states. The lineage maps each to the one that it grew from."""
        lineage, parent, tip = self.cache.lineages[self.number], self.resumed_from, self.deepest
        fork = self.key(self.request.fork) if self.request.fork else None
        lineage.pop(fork, None)
        if tip in (None, parent, fork):
            return
        if parent not in lineage or lineage[parent] is FALLBACK:
            lineage.pop(parent, None)  # a state that two turns resumed from is left alone
            lineage[tip] = None
        else:
            grandparent = lineage[parent]
            lineage[parent], lineage[tip] = FALLBACK, parent
            if lineage.pop(grandparent, None):
                self.pool.demote(self.pool.find(grandparent))
        if len(lineage) > self.pool.size + 1:
            for key in [key for key in lineage if not self.pool.find(key)]:
                del lineage[key]
