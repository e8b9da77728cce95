from latbench.cli import main

main()
