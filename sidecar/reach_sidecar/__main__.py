from reach_sidecar.cli import main

main(prog_name="reach")
