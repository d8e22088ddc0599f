from mat_arch.quickstart import main

if __name__ == "__main__":
    main()
