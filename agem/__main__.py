from agem.cli import main

main()
