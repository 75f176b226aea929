package cluster

import (
	"context"
	"io"
	"log/slog"

	"muster/cluster/internal/restore"
)

// RestoreResult says what a restore or a recovery has left.
type RestoreResult struct {
	// Name is the node's.
	Name string
	// SetAside is where the node's earlier etcd data has been moved to, if it had any.
	SetAside string
}

// Restore makes the node in a data directory the one member of the cluster in a
// backup. The directory must be empty, or that of a member of that cluster.
func Restore(ctx context.Context, dataDir, name string, file io.Reader, passphrase string, log *slog.Logger) (RestoreResult, error) {
	config := restore.Config{DataDir: dataDir, Name: name, CertLifetime: DefaultCertLifetime, Log: log}
	result, err := restore.FromBackup(ctx, config, file, passphrase)
	return RestoreResult(result), err
}

// Recover makes a member that has lost its quorum for good the only one.
func Recover(ctx context.Context, dataDir string, log *slog.Logger) (RestoreResult, error) {
	config := restore.Config{DataDir: dataDir, CertLifetime: DefaultCertLifetime, Log: log}
	result, err := restore.FromSurvivor(ctx, config)
	return RestoreResult(result), err
}
