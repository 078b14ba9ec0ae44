from collections.abc import Iterator

import pytest

from .kube import Kube, Namespace, start_api_server


@pytest.fixture(scope="session")
def kube(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kube]:
    with start_api_server(tmp_path_factory.mktemp("kube")) as server:
        yield server


@pytest.fixture
def namespace(kube: Kube) -> Namespace:
    return kube.create_namespace()
