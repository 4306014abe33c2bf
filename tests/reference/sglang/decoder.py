"""A decode rank under P/D."""

from tests.reference.sglang.rank import Hold, Rank
from tests.reference.sglang.tree import FULL, STATE, WINDOW


class Decoder(Rank):
    def __init__(self, deployment, role, wiring):
        super().__init__(deployment, role, wiring)
        self.reserve, self.received = 512, []

    def requeue(self, request):
        self.waiting.insert(0, request)
        self.stalled, self.short_of_window = True, False

    def preallocate(self, request):
        tree = self.tree
        tree.lock(request, tree.resumable(self.match(request)[0], host_too=False))
        hit, computed = self.locked_end(request), request.prefill_end
        tail_start = max(hit, self.down(computed - self.window)) if self.window else 0
        tail = self.up(computed) - tail_start if self.window else 0
        if self.holds:
            self.short_of_window = self.window > 0 and tail > self.available(WINDOW)
            lacks_state = self.has_state and self.available(STATE) < self.options.request_states
            lacks_pages = self.reserved_length(request) - hit > self.available(FULL) - self.reserved()
            if self.short_of_window or lacks_state or lacks_pages:
                del tree.locks[request]
                return False
        else:
            self.narrow_lock(request)
        tree.make_room(STATE, self.options.request_states)
        tree.make_room(FULL, (self.up(computed) - hit) // self.page)
        tree.make_room(WINDOW, tail // self.page)
        self.holds[request] = Hold(hit, request.length, fork=0, retired=tail_start)
        self.allocate(request, computed)
        self.waiting.remove(request)
        request.computed = computed
        if request.first_token_ps:
            self.received.insert(0, request)
        else:
            request.load_bytes = self.up(computed) - hit + tail + self.has_state * self.page
            self.clock.allocated(request)
        return True

    def start(self, request):
        request.length, request.decoding = request.computed + 1, True
        request.first_token_ps = request.first_token_ps or self.clock.now_ps
        self.holds[request].covered = request.computed
        self.stalled = False
        if request.output == 1:
            self.finish(request)
        else:
            self.checkpoint(request, finished=False)

    def receive(self):
        limit = self.role.max_running
        while True:
            if self.received and len(self.decoding()) < limit:
                self.start(self.received.pop(0))
            elif self.waiting and not self.stalled:
                self.short_of_window = False
                is_full = len(self.holds) >= (3 * limit if limit <= 32 else limit)
                self.stalled = is_full or not self.preallocate(self.waiting[0])
            else:
                return
