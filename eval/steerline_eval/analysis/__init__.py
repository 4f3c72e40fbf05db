"""From measures to claims: the tests, the recommendation and the curves that studies share."""
