from ledgerprobe.cli import main

main()
