# The cloud misbehaves, and recovers after ten minutes. Times count from the start of the scenario.
capacity:
  - {zone: eu-west-1a, count: 0, until_seconds: 600}
faults:
  # The first launch works, but its reply is lost. It must not be bought twice.
  - {kind: lost_reply, times: 1}
  # The next calls are throttled.
  - {kind: throttle, times: 3}
  # New instances stay out of listings for 15 seconds.
  - {kind: list_lag, seconds: 15, until_seconds: 600}
  # After five minutes one spot instance gets its two-minute notice.
  - {kind: interrupt, after_seconds: 300, seconds: 120, times: 1}
