"""MinIO on loopback, with a generated model in it."""

import os
import shutil
import sys
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.stores import S3, environment_for, is_cloud_variable


@contextmanager
def running(work):
    """Commands started meanwhile know no other store."""
    shutil.rmtree(folder := work / "minio", ignore_errors=True)
    with closing(S3(folder)) as server:
        for name in filter(is_cloud_variable, list(os.environ)):
            del os.environ[name]
        os.environ.update(environment_for(server.url), SHARDPREP_CACHE=str(folder / "cache"))
        yield server
    shutil.rmtree(folder, ignore_errors=True)  # it may be a mount point


def put(server, folder):
    """Returns its URL, in a bucket of its own."""
    return server.upload(folder, f"{server.new_bucket()}/{folder.name}")


@contextmanager
def serving(model, work):
    """Yields the server and the model's URL."""
    with running(work) as server:
        yield server, put(server, model)


def empty(server, url):
    for name in server.names(url):
        server.delete(f"{url}/{name}")
