from torch_ck._cli import main

main()
