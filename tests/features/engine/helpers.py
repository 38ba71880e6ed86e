"""This module has what several files of these tests use."""

import copy
import signal
import threading
import time

SERVER = "__import__('sys').modules['kernelext.features.engine.server']"


def ask(view, expression):
    return view.client[view.targets].apply_sync(eval, expression, {})


def same(a, b):
    import torch

    torch.testing.assert_close(a, b, rtol=0, atol=0)


def once(condition, act):
    """Do something from another thread, as soon as a condition holds."""

    def wait():
        while not condition():
            time.sleep(0.01)
        act()

    threading.Thread(target=wait, daemon=True).start()


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.drop, self.calls = nn.BatchNorm1d(4), nn.Dropout(0.3), 0
        self.lazy = nn.LazyLinear(4)
        self.turn = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    def forward(self, ids):
        self.calls += 1
        return self.head(self.drop(self.norm(self.turn(self.lazy(self.embed(ids))))))
torch.manual_seed(0)
model, ids, losses, seen = Net(), torch.arange(8), [], []
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
handle = model.norm.register_forward_hook(lambda module, args, out: seen.append(out.detach()))
model.embed.weight.register_hook(lambda grad: 2 * grad)
optimizer.register_step_post_hook(lambda *_: seen.append(torch.zeros(1)))
"""
STEP = """
optimizer.zero_grad()
loss = F.cross_entropy(model(ids), ids)
loss.backward()
optimizer.step()
schedule.step()
losses.append(loss.item())
"""


def trained(nb):
    model, optimizer = nb["model"], nb["optimizer"]
    grads = [p.grad for p in model.parameters()]
    random = nb("torch.get_rng_state()")
    state = optimizer.state_dict()["state"]
    return copy.deepcopy([model.state_dict(), grads, state, nb["losses"], nb["seen"], random])
