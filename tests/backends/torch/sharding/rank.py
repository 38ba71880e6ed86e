"""This program is one of two real ranks. It runs each cell that it reads, and prints the value."""

import json
import sys
import traceback

import torch.distributed as dist
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", rank=int(sys.argv[1]), world_size=2, store=store)
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    config.InteractiveShell.xmode = "Minimal"
    shell = InteractiveShell.instance(config=config)
    for line in sys.stdin:
        outcome = shell.run_cell(json.loads(line), store_history=True)
        error = outcome.error_before_exec or outcome.error_in_exec
        answer = error and "".join(traceback.format_exception(error)), outcome.result
        print(json.dumps(answer, default=repr), file=answers, flush=True)
