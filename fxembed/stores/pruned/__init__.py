"""Tables with fewer rows than ids, whose rows keep going to the ids that matter."""
