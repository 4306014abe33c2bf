"""The prefix tree of prompts once the harness has cut them into chat messages.

A stream's first prompt is a system message, if it has one, and one user message. Each later turn keeps what it
shares with the turn before, then adds an assistant message as long as that turn's output, and a user message.
The chat template marks where each message starts, so two prompts match only as far as their messages do too.
"""

from enum import IntEnum

from kvsim_kernels.jit import Ints, Record, Table, entry, kernel
from kvsim_kernels.replay.paths import Paths

_NONE = -1


class Opens(IntEnum):
    NOTHING = 0
    SYSTEM = 1
    USER = 2
    ASSISTANT = 3


class Piece(Record):
    """Blocks from `start` on, within one message and on one chain. Each prompt leaves it where it likes."""

    parent: int
    start: int
    chain: int
    opens: int
    first_child: int
    next_sibling: int


class Turn(Record):
    """Lengths are in blocks."""

    request: int
    opens_stream: bool
    hashed: int
    has_filler: bool
    kept: int  # of the turn before
    reply: int  # the most that its assistant message may take
    system: int  # given for a stream's first turn, and found for the others
    piece: int  # the result: where the prompt ends


class Count(Record):
    pieces: int


class Messages(Paths):
    turns: Table[Turn]
    pieces: Table[Piece]  # room for `count_pieces`
    first_root: Ints  # for each chain, -1 at first: the pieces that start a prompt on it
    count: Count


@kernel
def _piece(s: Messages, parent: int, start: int, chain: int, opens: int) -> int:
    """Find the piece or make it."""
    first = s.first_root[chain] if parent == _NONE else s.pieces[parent].first_child
    index = first
    while index != _NONE:
        piece = s.pieces[index]
        if piece.start == start and piece.chain == chain and piece.opens == opens:
            return index
        index = piece.next_sibling
    index = s.count.pieces
    s.count.pieces += 1
    piece = s.pieces[index]
    piece.parent, piece.start, piece.chain, piece.opens = parent, start, chain, opens
    piece.first_child, piece.next_sibling = _NONE, first
    if parent == _NONE:
        s.first_root[chain] = index
    else:
        s.pieces[parent].first_child = index
    return index


@kernel
def _add_message(s: Messages, turn: Turn, start: int, end: int, opens: int) -> None:
    while start < end:
        chain, chain_end = s.leaf[turn.request], end
        while s.start[chain] > start:
            chain, chain_end = s.parent[chain], s.start[chain]
        turn.piece = _piece(s, turn.piece, start, chain, opens)
        start, opens = chain_end, Opens.NOTHING.value


@kernel
def _shorten_replies(s: Messages) -> None:
    """A prompt ends with a user message, so a turn that only drops history must not end inside a reply."""
    for index in range(len(s.turns)):
        turn = s.turns[index]
        if turn.kept and turn.kept == turn.hashed and not turn.has_filler:
            author = index
            while s.turns[author].kept >= turn.hashed:
                author -= 1
            s.turns[author].reply = min(s.turns[author].reply, turn.hashed - 1 - s.turns[author].kept)


@entry
def count_pieces(s: Messages) -> int:
    """An upper bound: for each turn, two messages and each change of chain in the blocks that it adds."""
    pieces = 2 * len(s.turns)
    for index in range(len(s.turns)):
        chain = s.leaf[s.turns[index].request]
        while chain != _NONE and s.start[chain] > s.turns[index].kept:
            pieces += 1
            chain = s.parent[chain]
    return pieces


@entry
def cut_into_messages(s: Messages) -> None:
    _shorten_replies(s)
    for index in range(len(s.turns)):
        turn = s.turns[index]
        turn.piece = _NONE
        if turn.opens_stream:
            user_start = turn.system
            _add_message(s, turn, 0, user_start, Opens.SYSTEM.value)
        else:
            turn.piece, turn.system = s.turns[index - 1].piece, min(s.turns[index - 1].system, turn.kept)
            while turn.piece != _NONE and s.pieces[turn.piece].start >= turn.kept:
                turn.piece = s.pieces[turn.piece].parent
            user_start = turn.kept
            if turn.kept > turn.system:
                room = turn.hashed - turn.kept - (0 if turn.has_filler else 1)
                user_start += max(0, min(turn.reply, room))
            _add_message(s, turn, turn.kept, user_start, Opens.ASSISTANT.value)
        _add_message(s, turn, user_start, turn.hashed, Opens.USER.value)
