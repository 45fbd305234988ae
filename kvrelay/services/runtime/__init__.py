"""What every service needs: its lifecycle, gRPC set-up, authentication and work queues."""
