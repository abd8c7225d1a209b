"""A value net for tic-tac-toe, refitted after each round of self-play until it cannot lose.

It is saved as plain MlpJson, and if node is installed, player.mjs is checked to move alike.
"""

import argparse
import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

import mlpfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--out", type=Path, default=Path("tic-tac-toe.json"))
args = parser.parse_args()

GAMES, EXPLORE = 300, 0.4
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]

# A board has 1 for the player to move, -1 for the other and 0 for a free square.
# The net says what a board is worth to the player to move, from -1 to 1.
Board = tuple[int, ...]
EMPTY: Board = (0,) * 9


@cache
def result(board: Board) -> int | None:
    """What a finished game is worth to the player who would move next."""
    if any(board[a] == board[b] == board[c] == -1 for a, b, c in LINES):
        return -1
    return None if 0 in board else 0


@cache
def moves(board: Board) -> dict[int, Board]:
    """The board after each move, as the other player sees it."""
    free = [square for square in range(9) if board[square] == 0]
    return {at: tuple(-1 if i == at else -mark for i, mark in enumerate(board)) for at in free}


def features(boards: list[Board]) -> np.ndarray:
    marks = np.array(boards)
    return np.hstack([marks == 1, marks == -1])


def best_move(net: mlpfit.Net, board: Board) -> tuple[int, float]:
    """The move that leaves the other player worst off, and what it is worth."""
    after = list(moves(board).values())
    guesses = net.predict(features(after))[:, 0].clip(-0.999, 0.999)
    worth = [g if result(b) is None else result(b) for b, g in zip(after, guesses, strict=True)]
    return list(moves(board))[np.argmin(worth)], -min(worth)


def losses(net: mlpfit.Net, board: Board, is_our_turn: bool) -> int:
    """The games lost against every possible line of play, which includes all of minimax's."""
    if result(board) is not None:
        return is_our_turn and result(board) == -1
    squares = [best_move(net, board)[0]] if is_our_turn else moves(board)
    return sum(losses(net, moves(board)[square], not is_our_turn) for square in squares)


rng = np.random.default_rng(args.seed)
net = mlpfit.init([18, 128, 64, 1], seed=args.seed)
seen: dict[Board, None] = {}
for number in range(1, args.rounds + 1):
    for _ in range(GAMES):
        board = EMPTY
        while result(board) is None:
            seen[board] = None
            explores = rng.random() < EXPLORE
            square = rng.choice(list(moves(board))) if explores else best_move(net, board)[0]
            board = moves(board)[square]

    # There are more rows every round, but only the first round compiles.
    boards = list(seen)
    targets = [0.95 * best_move(net, board)[1] for board in boards]
    net = mlpfit.fit_net(net, features(boards), targets, lr=3e-3, epochs=60, seed=number)
    lost = losses(net, EMPTY, True), losses(net, EMPTY, False)
    print(f"round {number}: {len(boards):,} boards, {lost[0]} losses as X and {lost[1]} as O")
    if not any(lost):
        print("It never loses.")
        break

net.save(args.out, plain=True)
if shutil.which("node"):
    player = ["node", Path(__file__).with_name("player.mjs"), args.out]
    theirs = json.loads(subprocess.check_output(player, input=json.dumps(boards), text=True))
    same = sum(at == best_move(net, board)[0] for at, board in zip(theirs, boards, strict=True))
    print(f"The JavaScript player makes the same move on {same} of {len(boards)} boards.")
