"""A text game with Gymnasium's interface: find a number from hints."""

import random
import re

HIGHEST, GUESSES = 7, 3  # halving the range always wins, and three blind guesses win 3 times in 7


class GuessTheNumber:
    def reset(self, seed: int) -> tuple[str, dict]:
        """Start a game, and return the first user turn. All episodes of a group get the same seed."""
        self.secret, self.guesses = random.Random(seed).randint(1, HIGHEST), 0
        return f"Pick a number between 1 and {HIGHEST}.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict]:
        """Take the first number in the model's turn as its guess.

        Return the next user turn, the reward, whether the game is over, whether it was cut short, and an info dict.
        """
        self.guesses += 1
        is_last = self.guesses == GUESSES
        if not (found := re.search(r"\d+", text)):
            return "Pick a number.", 0.0, is_last, False, {}
        guess = int(found[0])
        if guess == self.secret:
            return "Right!", 1.0, True, False, {}
        return f"Pick a number {'higher' if guess < self.secret else 'lower'} than {guess}.", 0.0, is_last, False, {}
