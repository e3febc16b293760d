"""The process of one job: `python -m gpu_check.job MODULE [ARGUMENT ...] [--compile-ahead]`."""

import importlib
import os
import sys
from contextlib import nullcontext

from gpu_check.card import Card, emulated_card, fake_card
from llm_proto.errors import SetupError
from llm_proto.observability.logs import configure_logs

_AHEAD = "--compile-ahead"


def main() -> None:
    module, *arguments = (word for word in sys.argv[1:] if word != _AHEAD)
    run = importlib.import_module(f"gpu_check.{module}").run
    configure_logs()
    is_rehearsal = os.environ.get("THROUGHLINE_TEST_BACKEND") == "emulated"
    usual = nullcontext(emulated_card() if is_rehearsal else Card("cuda"))
    if _AHEAD in sys.argv:
        os.nice(19)
    try:
        with fake_card() if _AHEAD in sys.argv else usual as card:
            run(card, *arguments)
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
