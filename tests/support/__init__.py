"""What several test modules share: the oracle, checks against it, sample inputs and the recorded peers."""

import pytest

pytest.register_assert_rewrite("support.checks", "support.oracle", "support.peer_cases")
