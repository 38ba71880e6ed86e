"""The tests of `--on` share one real engine."""

import textwrap

import ipyparallel
import pytest
from engines import new_engine, running_cluster


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as started:
        yield started


@pytest.fixture(scope="package")
def engine(cluster):
    return new_engine(*cluster)


@pytest.fixture(autouse=True)
def gpu(nb, engine):
    nb.names["gpu"] = engine
    return engine


@pytest.fixture
def there(nb):
    """Run a cell on the engine, with no compiler."""
    return lambda cell: nb(f"%%run_on --on gpu --eager -o run\n{textwrap.dedent(cell).strip()}")


@pytest.fixture
def moved(monkeypatch):
    """Count the bytes that ipyparallel's client sends and receives."""
    counts, session = {"up": 0, "down": 0}, ipyparallel.client.client.Session
    send, deserialize = session.send, session.deserialize

    def sending(self, *args, buffers=None, **named):
        counts["up"] += sum(memoryview(each).nbytes for each in buffers or ())
        return send(self, *args, buffers=buffers, **named)

    def receiving(self, frames, *args, **named):
        counts["down"] += sum(map(len, frames))
        return deserialize(self, frames, *args, **named)

    monkeypatch.setattr(session, "send", sending)
    monkeypatch.setattr(session, "deserialize", receiving)

    def taken():
        found = dict(counts)
        counts.update(up=0, down=0)
        return found

    return taken
