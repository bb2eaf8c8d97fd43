from importlib.util import find_spec

from tests import ranks

# Each needs the environment that test_frameworks.sh sets up.
PACKAGES = {"test_olmo": "olmo_core", "test_titan": "torchtitan"}
collect_ignore = [f"{name}.py" for name in PACKAGES if not find_spec(PACKAGES[name])]
ranks.SLOW_IMPORTS += [f"tests.frameworks.{name}" for name in PACKAGES if find_spec(PACKAGES[name])]
