from reach_sidecar.demo import drill

ORDINARY = {"host", "user-agent", "accept-encoding", "connection", "content-type", "content-length"}


def test_a_slow_ticket_api_gets_many_duplicates_without_the_sidecar_and_none_with_it():
    alone, guarded = drill.compare()

    # Each model call is sent twice by the HTTP client, and the model calls twice.
    assert alone.duplicates >= 2 * len(drill.SUBJECTS)
    assert alone.headers <= ORDINARY, "the agent does nothing to help"
    assert guarded.tickets == dict.fromkeys(drill.SUBJECTS, 1)
    assert guarded.model_calls > len(drill.SUBJECTS), "the model retried too"
    # On a busy machine an agent may give up before its answer comes. None may hear of another's ticket.
    assert all(told == drill.FAILED or told.endswith(subject) for subject, told in guarded.told.items())
    assert guarded.confirmed > len(drill.SUBJECTS) / 2 > alone.confirmed
