package etcdnode

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"go.uber.org/zap/zapcore"

	"muster/internal/base/logwriter"
)

// harmlessPhrases mark the errors that etcd logs in the ordinary course of things.
var harmlessPhrases = slices.Concat(notAdmittedPhrases, []string{
	"closed",                   // etcd has closed its own listeners.
	"missing term information", // etcd makes a check too early on a new member, and soon repeats it.
	"permanently removed",      // A member is leaving.
	"server stopped",           // A member is leaving.
	"learner is not ready",     // The promotion is tried again.
})

func containsAny(text string, phrases []string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}

// logCore is a zapcore.Core that passes etcd's log on to the node's. Only errors
// keep their level. etcd's warnings are about events that Muster handles and
// reports in its own words, so they are logged for debugging.
type logCore struct {
	log *slog.Logger
	dir Dir
	// onStep is called with each message, on the goroutine that logs it, which waits for that.
	onStep func(message string)
}

func (logCore) Enabled(level zapcore.Level) bool { return level >= zapcore.InfoLevel }

func (c logCore) With([]zapcore.Field) zapcore.Core { return c }

func (logCore) Sync() error { return nil }

func (c logCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	c.onStep(entry.Message)
	debugging := c.Enabled(entry.Level) && c.log.Enabled(context.Background(), slog.LevelDebug)
	if debugging || entry.Level >= zapcore.ErrorLevel {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c logCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	details := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(details)
	}

	cause := fmt.Sprint(details.Fields["error"])
	harmless := entry.Level == zapcore.ErrorLevel && containsAny(entry.Message+cause, harmlessPhrases)
	level := slog.LevelError
	if entry.Level < zapcore.ErrorLevel || harmless {
		level = slog.LevelDebug
	}
	c.log.Log(context.Background(), level, "etcd: "+entry.Message, "details", details.Fields)
	return nil
}

// OnWrite implements zapcore.CheckWriteHook. It ends the process where etcd would panic. That
// may be on any of etcd's goroutines, with locks held, so nothing can be shut down in order.
func (c logCore) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	cause := entry.Message
	for _, field := range fields {
		if err, ok := field.Interface.(error); ok {
			cause += ": " + err.Error()
		}
	}
	c.log.Error(c.dir.fatalError(cause).Error())
	logwriter.Flush(c.log)
	os.Exit(1)
}
