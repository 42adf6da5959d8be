"""pmd's own records, made by hand, for tests that call its pure core."""

import pmd

OWNER = pmd.Owner(pid=1, host="here", started_at=1)
WAVE = pmd.Wave("w", pmd.WorkDir("/project/.pi/work"), OWNER, id="0" * 16, pi_bin="pi", kill_grace_ms=100)


def planned_lane(**settings):
    """Lane w/a, with these settings and the defaults for the rest."""
    return WAVE.enrol(pmd.plan_lane("a", settings, pmd.Config(), {}), 1)
