"""Runs the programs and the commands of docs/tutorial.md, as the page has them."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class TutorialTest(unittest.TestCase):
    def test_it_ends_in_a_server_that_tells_the_films_apart(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        blocks = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
        for language, text in blocks:
            if language != "sh":
                (folder / text.split()[1]).write_text(text)
        _install, *commands = (text for language, text in blocks if language == "sh")
        # The package is installed already. With JAGREC_TUTORIAL_FLAGS, g++ can link the compiled library, for speed.
        prelude = f"""
            set -eo pipefail
            python() {{ "{sys.executable}" "$@"; }}
            jagrec() {{ python -m jagrec "$@"; }}
            g++() {{ command g++ "$@" ${{JAGREC_TUTORIAL_FLAGS:-}}; }}
        """
        environment = os.environ | {"JAGREC": str(ROOT)}
        printed = subprocess.check_output(
            ["bash", "-c", prelude + "".join(commands)], cwd=folder, env=environment, text=True
        )

        liked, disliked = map(float, re.findall(r"^ok (.*)$", printed, re.MULTILINE))
        self.assertGreater(liked, 0.9)
        self.assertLess(disliked, 0.1)
        self.assertRegex(printed, r"\nerror .*expected an id in \[0, 100\)")
        self.assertIn("p99", printed)
        self.assertNotIn("torch", subprocess.check_output(["ldd", folder / "server"], text=True))


if __name__ == "__main__":
    unittest.main()
