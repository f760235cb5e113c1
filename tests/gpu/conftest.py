import pytest
from gpus import gpu_environment
from processes import Ranks


def ranks_fixture(name, tp, dp):
    @pytest.fixture(name=name, scope="module")  # since Liger patches transformers for the whole process
    def fixture():
        with Ranks(tp, dp, environment=gpu_environment, start_method="spawn") as ranks:
            yield ranks

    return fixture


one = ranks_fixture("one", 1, 1)
two = ranks_fixture("two", 2, 1)
four = ranks_fixture("four", 4, 1)
replicas = ranks_fixture("replicas", 1, 2)
two_by_two = ranks_fixture("two_by_two", 2, 2)
six = ranks_fixture("six", 2, 3)
