import pytest

from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.draft_model import DraftModelProposer
from tokenmill.worker.draft_head import HeadProposer


@pytest.fixture
def free_drafts(monkeypatch):
    """However loaded the machine is, drafts seem to cost nothing."""
    monkeypatch.setattr(StepCosts, "__call__", lambda self, num_tokens: 1.0)
    monkeypatch.setattr(DraftModelProposer, "round_cost", lambda self, count: 0.0)
    monkeypatch.setattr(HeadProposer, "round_cost", lambda self, count: 0.0)
