from jax_anomaly.cli import run

run()
