import pytest

import structio


@pytest.fixture
def register():
    classes = []
    yield lambda cls, parser: (classes.append(cls), structio.registerCustomArgParser(cls, parser))
    for cls in classes:
        structio.registerCustomArgParser(cls, None)
