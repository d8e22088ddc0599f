from mat_arch.upscale import main

if __name__ == "__main__":
    main()
