package cli

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	"muster/internal/backup"
	"muster/internal/base/durable"
	"muster/internal/base/textfmt"
	"muster/pb"
)

func backupCommand() *command {
	return &command{
		name:    "backup",
		args:    "FILE",
		summary: "Write the cluster's state and keys to a new file, under a passphrase",
		example: "muster cluster backup muster.backup --passphrase-file /root/passphrase",
		flags:   []cli.Flag{passphraseFlag(), dataDirFlag()},
		run:     withClient(runBackup),
	}
}

func runBackup(in *invocation, c *client) error {
	path := in.arg(0)
	if path == "-" {
		return exitf(exitUsage, "a backup cannot go to standard output, as it may have to start over; give the name of a new file")
	}
	if err := checkNotExist(path, "give the name of a new file"); err != nil {
		return err
	}
	passphrase, err := in.newPassphrase()
	if err != nil {
		return err
	}

	file, err := createAtomically(path)
	if err != nil {
		return fileError("write", path, err)
	}
	defer func() { _ = file.Cleanup() }()
	keys, err := downloadBackup(in.ctx, c, file.File, passphrase)
	if err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	if err := durable.SyncDir(filepath.Dir(path)); err != nil {
		return fileError("write", path, err)
	}

	in.printf("%s: %s backed up", path, textfmt.Count(keys, "key"))
	return nil
}

// downloadBackup writes a backup to file, and returns how many keys it has. It
// starts over if the leader changes meanwhile.
func downloadBackup(ctx context.Context, c *client, file *os.File, passphrase string) (int, error) {
	buffer := bufio.NewWriter(file)
	var w *backup.Writer
	var keys int

	startOver := func() (err error) {
		keys = 0
		buffer.Reset(file)
		if _, err := file.Seek(0, io.SeekStart); err != nil {
			return err
		}
		if err := file.Truncate(0); err != nil {
			return fmt.Errorf("cannot start %s over", file.Name())
		}
		w, err = backup.NewWriter(buffer, passphrase)
		return err
	}
	open := func(ctx context.Context) (grpc.ServerStreamingClient[pb.BackupChunk], error) {
		return c.Backup(ctx, &pb.BackupRequest{})
	}
	err := readStream(ctx, c, open, func(chunk *pb.BackupChunk) error {
		// Only the first chunk of a stream has the credentials.
		if chunk.Credentials != nil {
			if err := startOver(); err != nil {
				return err
			}
		}
		keys += len(chunk.Entries)
		return w.Write(chunk)
	})
	if err != nil {
		return 0, err
	}

	if err := w.Close(); err != nil {
		return 0, err
	}
	return keys, buffer.Flush()
}
