package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	"muster/internal/backup"
	"muster/internal/base/textfmt"
	"muster/pb"
)

func backupCommand() *command {
	return &command{
		name: "backup", words: "FILE", summary: "Write the cluster's state and keys to a new file, under a passphrase",
		example: "muster cluster backup muster.backup --passphrase-file /root/passphrase", flags: []cli.Flag{passphraseFlag(), dataDirFlag()},
		run: connected(func(in *invocation, c *client) error {
			path := in.arg(0)
			if path == "-" {
				return exitf(exitUsage, "a backup cannot go to standard output, as it may have to start over; give the name of a new file")
			} else if err := checkNew(path, "give the name of a new file"); err != nil {
				return err
			}
			phrase, err := in.passphrase(true)
			if err != nil {
				return err
			}
			// The file gets its name only when it is whole.
			f, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".partial-")
			if err != nil {
				return cannot("write", path, err)
			}
			defer os.Remove(f.Name())
			keys, err := in.writeBackup(c, f, phrase)
			if err := cmp.Or(err, f.Sync(), f.Close()); err != nil {
				return err
			}
			if err = os.Rename(f.Name(), path); err == nil {
				in.print("%s: %s backed up", path, textfmt.Count(keys, "key"))
			}
			return err
		}),
	}
}

// writeBackup starts over if the leader changes meanwhile.
func (in *invocation) writeBackup(c *client, f *os.File, phrase string) (keys int, err error) {
	var w *backup.Writer
	out := bufio.NewWriter(f)
	err = receive(in.ctx, c, func() (grpc.ServerStreamingClient[pb.BackupChunk], error) {
		return c.Backup(in.ctx, &pb.BackupRequest{})
	}, func(chunk *pb.BackupChunk) (err error) {
		if chunk.Credentials != nil {
			out.Reset(f)
			if _, err := f.Seek(0, io.SeekStart); err != nil {
				return err
			}
			keys = 0
			if w, err = backup.NewWriter(out, phrase); err != nil || f.Truncate(0) != nil {
				return cmp.Or(err, fmt.Errorf("cannot start %s over", f.Name()))
			}
		}
		keys += len(chunk.Entries)
		return w.Write(chunk)
	})
	if err != nil {
		return 0, err
	}
	return keys, cmp.Or(w.Close(), out.Flush())
}
