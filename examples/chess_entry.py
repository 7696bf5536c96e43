"""Train both chess presets on your games, duel them, and ask the new entry for a move through transformers alone.

    python examples/chess_entry.py GAMES.pgn [STEPS] [FOLDER]

Lichess exports any player's games as PGN. A few hundred steps are enough to see the difference.
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from tiltyard import chess


def main(games: str, steps: str = "300", folder: str = "runs/chess") -> None:
    board, template = (
        chess.train(games, Path(folder, preset), preset=preset, max_steps=int(steps)).out
        for preset in ("board", "template")
    )
    for entry in (board, template):
        print(entry, *chess.evaluate(entry, positions=50, games=0).lines(), sep="\n")
    result = chess.duel(board, template, Path(folder, "duel"), pairs=10)
    print(result.summary, *result.lines(), sep="\n")

    tokenizer = AutoTokenizer.from_pretrained(board, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(board, trust_remote_code=True)
    prompt = tokenizer("[BOS] WPe2e4 BPe7e5", return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=6, eos_token_id=tokenizer.convert_tokens_to_ids(" "))
    print(tokenizer.decode(written[0], skip_special_tokens=True).strip())


if __name__ == "__main__":
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 4 else sys.exit(__doc__)
