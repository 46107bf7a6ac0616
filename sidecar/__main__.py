from sidecar import cli, stdio


def main() -> None:
    stdio.buffer_stdout()
    cli.main(prog_name="headway")


if __name__ == "__main__":
    main()
