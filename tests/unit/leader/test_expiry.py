from meshd.leader.events import Submitted, Surveyed
from meshd_protocol.job import parse_job
from meshd_protocol.journal import Admitted
from tests.unit.leader.rig import Rig


def test_an_upload_goes_at_the_second_survey_unless_a_job_has_named_it():
    rig, survey = Rig({}), Surveyed(frozenset(), frozenset({"named", "unused"}))
    rig.send(None, survey)
    assert not rig.purges
    spec = parse_job({"program": "p"}).packed()
    rig.send(None, Submitted(Admitted(job=1, token="t", submitted_at=0, spec=spec, sent=["named"]), 0))
    rig.send(None, survey)
    assert not rig.purges
    rig.now += 3600
    rig.send(None, survey)
    assert [purge.objects for purge in rig.purges] == [{"unused"}]
